"""EXL3, the trellis format of exllamav3.

``format``, ``headers``, ``packed``, ``shards`` and ``deepseek_v4`` need only torch. ``linear`` and ``experts`` are the
entry points to the Triton kernels.
"""

from .format import Exl3Error, decode, reconstruct

__all__ = ["Exl3Error", "decode", "reconstruct"]
