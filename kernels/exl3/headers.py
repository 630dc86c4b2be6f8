"""Which layers of a checkpoint are EXL3, and how. Only the safetensors headers are read, not config.json."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..checkpoints.headers import TensorInfo, describe
from .embeddings import GROUP
from .format import BLOCK, TILE, Exl3Error, rate_of

SUFFIXES = ("trellis", "suh", "svh", "su", "sv", "mcg", "mul1")
FLOATS = ("F16", "BF16", "F32")
ADVICE = "Download or convert the checkpoint again."
MISMATCH = "Check that config.json belongs to these weights."


class Layer(NamedTuple):
    """One EXL3 matrix. Its sizes include the padding to multiples of 128."""

    name: str  # in the checkpoint, without a suffix
    inputs: int
    outputs: int
    bits: float
    codebook: str
    suffixes: tuple[str, ...]  # of the tensors that it has
    factor: float = 1  # for its outputs; see ``architectures.output_factor``


@dataclass
class Catalog:
    """The matrices of a checkpoint, by name."""

    layers: dict[str, Layer] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # the type of each ordinary ``.weight``
    tables: dict[str, tuple[int, int]] = field(default_factory=dict)  # quantized embeddings: tokens, padded width
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.layers or name in self.weights

    def unquantized(self, name: str) -> bool:
        return name not in self.layers and self.weights.get(name) in FLOATS

    def add_names(self, rename: Callable[[str], str | None]) -> None:
        """Register each matrix under a second name. ``rename`` takes and gives names of tensors; None drops one."""

        def renamed(name: str, suffix: str) -> str | None:
            new = rename(name + suffix)
            return new.removesuffix(suffix) if new and new.endswith(suffix) else None

        self.layers |= {new: layer for name, layer in self.layers.items() if (new := renamed(name, ".trellis"))}
        self.weights |= {new: dtype for name, dtype in self.weights.items() if (new := renamed(name, ".weight"))}

    def all_or_none(self, names: Sequence[str]) -> list[Layer]:
        """The layers of these names, which must be EXL3 together or not at all."""
        found = [self.layers[name] for name in names if name in self.layers]
        if found and len(found) < len(names):
            absent = next(name for name in names if name not in self.layers)
            raise Exl3Error(f"{absent}.trellis is missing, though {found[0].name} is EXL3 and needs it. {ADVICE}")
        return found


def read_catalog(tensors: Mapping[str, TensorInfo]) -> Catalog:
    """Find and check every EXL3 layer."""
    catalog = Catalog(tensors=tensors)
    groups: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in tensors.items():
        stem, _, suffix = name.rpartition(".")
        if suffix == "trellis" and f"{stem}.signs" in tensors:
            catalog.tables[stem] = _read_table(stem, info, tensors[f"{stem}.signs"])
        elif suffix in SUFFIXES:
            groups[stem][suffix] = info
        elif suffix == "weight" and len(info.shape) == 2:
            catalog.weights[stem] = info.dtype
    catalog.layers = {name: _read_layer(name, group) for name, group in groups.items()}
    return catalog


def _read_table(name: str, trellis: TensorInfo, signs: TensorInfo) -> tuple[int, int]:
    groups = signs.shape[0] if signs.shape[1:] == (GROUP,) else 0
    widths = [(groups * (1 + bits * GROUP // 16),) for bits in range(1, 9)]
    if not groups or trellis.dtype != "I16" or trellis.shape[1:] not in widths:
        raise Exl3Error(
            f"{name}.trellis is {describe(trellis)} and {name}.signs is {describe(signs)}, which is not an embedding "
            f"table of 1 to 8 bits in groups of {GROUP}. {ADVICE}"
        )
    return trellis.shape[0], groups * GROUP


def _read_layer(name: str, tensors: Mapping[str, TensorInfo]) -> Layer:
    if "trellis" not in tensors:
        raise Exl3Error(f"{name}.trellis is missing, though {name}.{next(iter(tensors))} is there. {ADVICE}")
    if "mcg" in tensors and "mul1" in tensors:
        raise Exl3Error(f"{name}.mcg and {name}.mul1 mark two codebooks for one trellis. {ADVICE}")
    codebook = "mcg" if "mcg" in tensors else "mul1" if "mul1" in tensors else "3inst"
    trellis = tensors["trellis"]
    bits = rate_of(trellis.shape, codebook, f"{name}.trellis")
    inputs, outputs = trellis.shape[0] * TILE, trellis.shape[1] * TILE
    if trellis.dtype != "I16" or inputs % BLOCK or outputs % BLOCK or not inputs * outputs:
        raise Exl3Error(
            f"{name}.trellis is {describe(trellis)}; a trellis is I16, and 8 of its tiles make a block of 128 "
            f"on each of the first two axes. {ADVICE}"
        )
    for signs, size in (("su", inputs), ("sv", outputs)):
        scales = signs + "h"
        if scales in tensors:
            suffix, valid = scales, tensors[scales].dtype in FLOATS and tensors[scales].shape == (size,)
        elif signs in tensors:
            suffix, valid = signs, tensors[signs] == ("I16", (size // 16,))
        else:
            raise Exl3Error(f"{name}.{scales} is missing. {ADVICE}")
        if not valid:
            raise Exl3Error(
                f"{name}.{suffix} is {describe(tensors[suffix])}, which does not fit a trellis "
                f"of {inputs} inputs and {outputs} outputs. {ADVICE}"
            )
    return Layer(name, inputs, outputs, bits, codebook, tuple(suffix for suffix in SUFFIXES if suffix in tensors))
