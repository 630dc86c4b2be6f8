"""Find the block-FP8 layers of a checkpoint whose configuration does not mention them.

Such a layer has ``X.weight`` in F8_E4M3 and ``X.weight_scale_inv``, one scale for each square block. Errors are
recorded per layer and raised only when that layer is asked for, since an engine skips the parts of a checkpoint
that it does not build, such as a drafter or a vision tower.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from .headers import CheckpointError, TensorInfo, describe, read_header, read_headers

BLOCK_SIZES = (128, 64, 256, 32, 512, 16)  # the likeliest first, for shapes that fit several
SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")
SCALE = "weight_scale_inv"


class Layer(NamedTuple):
    tensor: str  # its weight's name in the checkpoint
    outputs: int
    fp8: bool = False  # the weight is 8-bit floating point, or has block scales
    block_scaled: bool = False
    error: str | None = None


@dataclass(frozen=True)
class HybridCheckpoint:
    layers: Mapping[str, Layer]  # all that have a weight, by module name
    block: int

    @property
    def block_scaled(self) -> int:
        return sum(layer.block_scaled for layer in self.layers.values())

    def renamed(self, rename: Callable[[dict[str, Layer]], dict[str, Layer]]) -> "HybridCheckpoint":
        """Rename the layers as an engine renames tensors. Its rules may need the dot after a module's name."""
        tensors = rename({f"{name}.weight": layer for name, layer in self.layers.items()})
        return replace(self, layers={name.rpartition(".")[0]: layer for name, layer in tensors.items()})

    def parts(self, name: str, fused: Mapping[str, Sequence[str]]) -> list[Layer]:
        """The layers of the checkpoint that load into the engine's module ``name``, by whole names only."""
        for candidate in (name, f"model.{name}"):
            parent, dot, last = candidate.rpartition(".")
            names = [candidate] if candidate in self.layers else [parent + dot + part for part in fused.get(last, ())]
            if found := [self.layers[part] for part in names if part in self.layers]:
                return found
        return []

    def is_block_fp8(self, name: str, fused: Mapping[str, Sequence[str]]) -> bool:
        """Whether the linear layer ``name`` is stored as block FP8. Raises if it is so only in part, or wrongly."""
        parts = self.parts(name, fused)
        scaled = next((part for part in parts if part.block_scaled), None)
        if scaled is None:
            return False
        for part in parts:
            if part.error:
                raise CheckpointError(part.error)
            if not part.block_scaled:
                raise CheckpointError(
                    f"{name} is one fused layer, but {scaled.tensor} is block FP8 and {part.tensor} is not. "
                    "Store all of its parts in one format."
                )
        for part in parts[:-1]:
            if part.outputs % self.block:
                raise CheckpointError(
                    f"{part.tensor} has {part.outputs} rows, so it ends inside a block of {self.block} and cannot be "
                    f"fused into {name}. Store that layer in 16 bits."
                )
        return True

    def refuse_fp8(self, name: str, fused: Mapping[str, Sequence[str]], experts: bool = False) -> None:
        """Raise if FP8 tensors would load into ``name``, a module that was built without FP8 weights.

        ``experts`` says that the module holds all the layers below its name.
        """
        parts = self.parts(name, fused)
        if experts:
            below = (f"{name}.", f"model.{name}.")
            parts += [layer for other, layer in self.layers.items() if other.startswith(below)]
        for part in parts:
            if part.fp8:
                raise CheckpointError(
                    part.error
                    or f"{part.tensor} is block FP8, but {name} is not a linear layer that this model lets be "
                    "quantized. Store that tensor as the INT4 checkpoint had it."
                )


def read(folder: Path) -> HybridCheckpoint | None:
    """``find`` for a folder. What is wrong with a checkpoint that has no FP8 is left to the engine."""
    try:
        return find(read_headers(folder))
    except CheckpointError:
        for path in folder.glob("*.safetensors"):
            with contextlib.suppress(CheckpointError):
                if find(read_header(path)):
                    break
        else:
            return None
        raise


def find(tensors: Mapping[str, TensorInfo]) -> HybridCheckpoint | None:
    """The layers of a checkpoint, or None if none of them is FP8."""
    modules: dict[str, dict[str, TensorInfo]] = {}
    for name, info in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf in ("weight", "qweight", "weight_scale", SCALE):
            modules.setdefault(module, {})[leaf] = info
    if not any(map(_is_fp8, modules.values())):
        return None
    # The size that most layers agree on, so that an error names the layer that differs.
    votes = Counter(size for leaves in modules.values() for size in _block_sizes(leaves))
    block = max(BLOCK_SIZES, key=votes.__getitem__)
    return HybridCheckpoint({name: _layer(name, leaves, block) for name, leaves in modules.items()}, block)


def _is_fp8(leaves: Mapping[str, TensorInfo]) -> bool:
    return SCALE in leaves or ("weight" in leaves and leaves["weight"].dtype.startswith("F8_"))


def _block_sizes(leaves: Mapping[str, TensorInfo]) -> list[int]:
    """Scale shapes are ceilings: 576 outputs have 5 blocks of 128."""
    if "weight" not in leaves or SCALE not in leaves or len(leaves["weight"].shape) != 2:
        return []
    return [size for size in BLOCK_SIZES if leaves[SCALE].shape == _blocks(leaves["weight"].shape, size)]


def _blocks(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    return tuple(-(-length // size) for length in shape)


def _layer(name: str, leaves: Mapping[str, TensorInfo], block: int) -> Layer:
    leaf = next(leaf for leaf in ("weight", "qweight", SCALE, "weight_scale") if leaf in leaves)
    layer = Layer(f"{name}.{leaf}", outputs=(*leaves[leaf].shape, 0)[0])
    if not _is_fp8(leaves):
        return layer
    return layer._replace(fp8=True, block_scaled=SCALE in leaves, error=_error(name, leaves, block))


def _error(name: str, leaves: Mapping[str, TensorInfo], block: int) -> str | None:
    weight, scale = leaves.get("weight"), leaves.get(SCALE)
    if "qweight" in leaves:
        return f"{name}.qweight lies beside FP8 tensors of the same layer. Remove the stale ones."
    if weight is None:
        return f"{name}.{SCALE} has no {name}.weight beside it. Add the weight or remove the scale."
    if scale is None and "weight_scale" in leaves:
        return (
            f"{name}.weight_scale marks per-tensor or per-channel FP8, but a hybrid checkpoint takes only block FP8. "
            f"Quantize that layer in blocks, with {SCALE}."
        )
    if scale is None:
        return f"{name}.weight is {weight.dtype}, but {name}.{SCALE} is missing. Add its scales."
    if weight.dtype != "F8_E4M3" or len(weight.shape) != 2:
        return f"{name}.weight has block scales, so it must be an F8_E4M3 matrix, not {describe(weight)}."
    if scale.dtype not in SCALE_DTYPES:
        return f"{name}.{SCALE} is {scale.dtype}, not one of {', '.join(SCALE_DTYPES)}."
    if scale.shape != _blocks(weight.shape, block):
        return (
            f"{name}.{SCALE} is {list(scale.shape)}, but a {list(weight.shape)} weight in blocks of {block} × {block} "
            f"needs {list(_blocks(weight.shape, block))}. All layers must use one square block size."
        )
    return None
