"""One rank's share of some EXL3 layers: which tiles it keeps, where they go, and whether all have arrived."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .format import BLOCK, TILE, Exl3Error, unpack_signs
from .headers import MISMATCH, Layer
from .packed import Packed, Run

Lookup = Callable[[str], Tensor]  # finds what ``Shard.allocate`` made, even if the engine has moved it since


class Cut(NamedTuple):
    """The range that a rank keeps of an axis, and the axis's size in the model, without padding."""

    start: int
    stop: int
    size: int

    @classmethod
    def share(cls, size: int, rank: int = 0, ranks: int = 1) -> "Cut":
        return cls(size * rank // ranks, size * (rank + 1) // ranks, size)

    @property
    def blocks(self) -> range:
        """The whole blocks of 128 that cover the range, at least one."""
        first = min(self.start, self.size - 1) // BLOCK * BLOCK
        return range(first, max(padded(self.stop), first + BLOCK))


class Member(NamedTuple):
    """Some outputs of one layer, or of one layer in each expert."""

    layers: Sequence[Layer]
    outputs: Cut


class _Run(NamedTuple):
    members: Sequence[int]
    experts: tuple[int, ...]
    bits: float
    codebook: str


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def cut_members(layers: Sequence[Layer], parts: Sequence[Cut]) -> list[tuple[int, Member]]:
    """Match the parts of a fused layer, such as q, k and v, to the layers that store them, one or several each.

    Returns the members, each with the index of its layer's first part. The patches of earlier releases of forkq use
    this; ``pack.member_cuts`` also takes a part that is stored as several layers.
    """
    members: list[tuple[int, Member]] = []
    first = 0
    for index, layer in enumerate(layers):
        stop = first + 1
        while len(parts) - stop >= len(layers) - index and (
            index == len(layers) - 1 or padded(sum(part.size for part in parts[first:stop])) < layer.outputs
        ):
            stop += 1
        offsets = [0, *accumulate(part.size for part in parts[first:stop])]
        cuts: list[Cut] = []
        for offset, part in zip(offsets, parts[first:stop], strict=False):
            start = cuts.pop().start if cuts and cuts[-1].stop == offset + part.start else offset + part.start
            cuts.append(Cut(start, offset + part.stop, offsets[-1]))
        members += [(first, Member([layer], cut)) for cut in cuts]
        first = stop
    return members


class Shard:
    """Lay members side by side, in as few runs as their rates and codebooks allow.

    The rotations mix blocks of 128, so cuts must fall between blocks. With ``overlap``, a rank may instead keep every
    block that its outputs touch: that is for a vocabulary, which no GPU count divides into whole blocks.
    """

    def __init__(self, members: Sequence[Member], inputs: Cut, overlap: bool = False) -> None:
        for member in members:
            for layer in member.layers:
                _check_cut(layer, "inputs", layer.inputs, inputs, overlap=False)
                _check_cut(layer, "outputs", layer.outputs, member.outputs, overlap)
        self.members, self.inputs = members, inputs
        self.experts = len(members[0].layers)
        *starts, self.outputs = accumulate((len(member.outputs.blocks) for member in members), initial=0)
        self.starts = tuple(starts)
        self.columns = [  # where each member's own outputs lie in the product
            (start + cut.start - cut.blocks.start, start + cut.stop - cut.blocks.start)
            for start, (_, cut) in zip(starts, members, strict=True)
        ]
        self.runs: list[_Run] = []
        kinds = [[(layer.bits, layer.codebook) for layer in member.layers] for member in members]
        for kind_of, group in groupby(range(len(members)), kinds.__getitem__):
            neighbours = list(group)
            for kind in sorted(set(kind_of)):
                self.runs.append(_Run(neighbours, tuple(e for e in range(self.experts) if kind_of[e] == kind), *kind))
        self._arrived = torch.zeros(len(members), self.experts, 3, dtype=torch.bool, device="cpu").tolist()

    def allocate(self) -> dict[str, Tensor]:
        """Storage on torch's default device: this rank's share of the checkpoint, and small expert indices."""
        inputs = len(self.inputs.blocks)
        tensors = {
            "suh": torch.empty(self.experts, len(self.members), inputs, dtype=torch.float16),
            "svh": torch.empty(self.experts, self.outputs, dtype=torch.float16),
        }
        for index, run in enumerate(self.runs):
            outputs = sum(len(self.members[member].outputs.blocks) for member in run.members)
            shape = len(run.experts), inputs // TILE, outputs // TILE, int(TILE * run.bits)
            tensors[f"trellis{index}"] = torch.empty(shape, dtype=torch.int16)
            if len(run.experts) < self.experts:
                tensors[f"places{index}"] = self._places(run)
        return tensors

    def _places(self, run: _Run) -> Tensor:
        places = [run.experts.index(e) if e in run.experts else -1 for e in range(self.experts)]
        return torch.tensor(places, dtype=torch.int32)

    def packed(self, lookup: Lookup) -> Packed:
        runs = [
            Run(
                lookup(f"trellis{index}"),
                run.codebook,
                self.starts[run.members[0]],
                lookup(f"places{index}") if len(run.experts) < self.experts else None,
            )
            for index, run in enumerate(self.runs)
        ]
        return Packed(tuple(runs), lookup("suh"), lookup("svh"), self.starts)

    def load(self, lookup: Lookup, member: int, expert: int, suffix: str, value: Tensor) -> None:
        """Keep this rank's share of a whole tensor from the checkpoint. Markers and unknown suffixes are dropped."""
        for name, index, piece in self.pieces(member, expert, suffix, value):
            lookup(name).data[index] = piece

    def pieces(self, member: int, expert: int, suffix: str, value: Tensor) -> Iterator[tuple[str, Any, Tensor]]:
        """What ``load`` writes: the name of some storage, an index into it, and the values.

        Together, a checkpoint's tensors write every element of the storage once, so a reload restores all of it.
        """
        layer, cut = self.members[member].layers[expert], self.members[member].outputs
        inputs, columns = self.inputs.blocks, cut.blocks
        if suffix in ("su", "sv") and suffix + "h" not in layer.suffixes:
            suffix, value = suffix + "h", unpack_signs(value)
        shapes = {
            "trellis": (layer.inputs // TILE, layer.outputs // TILE, int(TILE * layer.bits)),
            "suh": (layer.inputs,),
            "svh": (layer.outputs,),
        }
        if suffix not in shapes:
            return
        if value.shape != shapes[suffix]:
            raise Exl3Error(
                f"{layer.name}.{suffix} arrived with shape {list(value.shape)}, but the checkpoint's headers gave "
                f"{list(shapes[suffix])}. New weights must have the same rates as those loaded at start-up."
            )
        if suffix == "suh":
            yield "suh", (expert, member), value[inputs.start : inputs.stop]
        elif suffix == "svh":
            svh = (value[columns.start : columns.stop].float() * layer.factor).half()
            if layer.factor != 1 and not svh.isfinite().all():
                raise Exl3Error(f"{layer.name}.svh overflows fp16 when its factor of {layer.factor:g} is restored.")
            svh[cut.size - columns.start :] = 0  # so that padding yields exact zeros
            yield "svh", (expert, slice(self.starts[member], self.starts[member] + len(svh))), svh
        else:
            index, run = next((i, r) for i, r in enumerate(self.runs) if member in r.members and expert in r.experts)
            first = (self.starts[member] - self.starts[run.members[0]]) // TILE
            tiles = value[inputs.start // TILE : inputs.stop // TILE, columns.start // TILE : columns.stop // TILE]
            place = run.experts.index(expert)
            yield f"trellis{index}", (place, slice(None), slice(first, first + tiles.shape[1])), tiles
            if len(run.experts) < self.experts and (member, place) == (run.members[0], 0):
                yield f"places{index}", slice(None), self._places(run)
        self._arrived[member][expert][list(shapes).index(suffix)] = True

    def check_loaded(self, allow_untouched: bool = False) -> None:
        """Refuse to run on uninitialised memory, if a model's loader skipped some tensors."""
        missing = [
            f"{layer.name}.{suffix}"
            for member, experts in zip(self.members, self._arrived, strict=True)
            for layer, flags in zip(member.layers, experts, strict=True)
            for suffix, arrived in zip(("trellis", "suh", "svh"), flags, strict=True)
            if not arrived
        ]
        if missing and not (allow_untouched and len(missing) == 3 * self.experts * len(self.members)):
            raise Exl3Error(
                f"{missing[0]} is in the checkpoint, but the model's loader never delivered it "
                f"({len(missing)} missing in this layer). This architecture's loader does not pass EXL3 tensors on."
            )


def _check_cut(layer: Layer, axis: str, stored: int, cut: Cut, overlap: bool) -> None:
    if stored != padded(cut.size):
        raise Exl3Error(f"{layer.name}.trellis has {stored} {axis}, but the model's layer has {cut.size}. {MISMATCH}")
    if not overlap and (cut.start % BLOCK or (cut.stop % BLOCK and cut.stop != cut.size)):
        raise Exl3Error(
            f"{layer.name}.trellis cannot be cut to {axis} {cut.start} to {cut.stop} of {cut.size}: EXL3 shards must "
            f"start and end at multiples of {BLOCK}. Choose a smaller tensor-parallel size, or pipeline parallelism; "
            "for routed experts, --enable-expert-parallel also works."
        )
