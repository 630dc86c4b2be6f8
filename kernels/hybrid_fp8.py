"""The name under which the patches of earlier forkq releases import ``checkpoints.hybrid_fp8``."""

from .checkpoints.hybrid_fp8 import HybridCheckpoint, find, read

__all__ = ["HybridCheckpoint", "find", "read"]
