"""What a safetensors checkpoint holds, read from its headers alone."""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class CheckpointError(ValueError):
    """A checkpoint is unreadable or contradicts itself. The message names the file or the tensor."""


class TensorInfo(NamedTuple):
    dtype: str  # as safetensors spells it: "BF16", "F8_E4M3", "I16"
    shape: tuple[int, ...]


def from_metadata(metadata: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """Convert a parsed header, or the same mapping as a model hub reports it."""
    return {
        name: TensorInfo(entry["dtype"], tuple(entry["shape"]))
        for name, entry in metadata.items()
        if name != "__metadata__"
    }


def read_header(path: Path) -> dict[str, TensorInfo]:
    """The tensors of one safetensors file."""
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > MAX_HEADER_BYTES:
                raise ValueError("no header; it may be a Git LFS pointer or an error page")
            header = json.loads(file.read(length))
        tensors = from_metadata(header)
        size = 8 + length + max((header[name]["data_offsets"][1] for name in tensors), default=0)
        if path.stat().st_size < size:
            raise ValueError(f"it ends after {path.stat().st_size} of {size} bytes")
        return tensors
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise CheckpointError(f"{path} is not a readable safetensors file ({error}). Download it again.") from error


def weight_files(folder: Path) -> list[Path]:
    """The files that an engine would load: those that the index lists, or all if there is no index."""
    index = folder / INDEX
    if not index.is_file():
        return sorted(folder.glob("*.safetensors"))
    try:
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} has no valid weight_map ({error}). Download it again.") from error


def read_headers(folder: str | os.PathLike[str]) -> dict[str, TensorInfo]:
    """Every tensor of the checkpoint in ``folder``; empty if it is not stored as safetensors.

    Engines load every tensor of every file, wherever the index places it. So a name that two files define
    differently is an error: which one wins would depend on the order of loading.
    """
    tensors: dict[str, TensorInfo] = {}
    files: dict[str, Path] = {}
    for path in weight_files(Path(folder)):
        for name, info in read_header(path).items():
            if tensors.setdefault(name, info) != info:
                raise CheckpointError(
                    f"{name} is {describe(tensors[name])} in {files[name].name} but {describe(info)} in "
                    f"{path.name}. Remove the stale copy from the checkpoint."
                )
            files[name] = path
    return tensors


def describe(info: TensorInfo) -> str:
    return f"{info.dtype} {list(info.shape)}"
