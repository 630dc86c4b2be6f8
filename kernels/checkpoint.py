"""The name under which the patches of earlier forkq releases import ``checkpoints.headers``."""

from .checkpoints.headers import CheckpointError, TensorInfo, from_metadata, read_headers

__all__ = ["CheckpointError", "TensorInfo", "from_metadata", "read_headers"]
