"""EXL3, the trellis format of exllamav3.

``linear`` and ``experts`` are the entry points to the Triton kernels, and engines call them through ``serving``.
Loading needs only torch: ``headers`` reads a pack, ``pack`` matches its matrices to a model's layers, ``shards`` cuts
them for one rank, and ``ledger`` accounts for every tensor.
``dense``, ``routed``, ``storage`` and ``loading`` are what the engines' adapters have in common.
"""

from .format import Exl3Error, decode, reconstruct

__all__ = ["Exl3Error", "decode", "reconstruct"]
