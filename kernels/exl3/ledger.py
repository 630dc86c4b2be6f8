"""Closed loading: each EXL3 tensor of a pack goes to one layer, is a known leftover, or stops the start-up."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .architectures import RENAMED
from .embeddings import GROUP, decode_table
from .format import MULTIPLIERS, Exl3Error, reconstruct, unpack_signs
from .headers import ADVICE, MISMATCH, SUFFIXES, Layer
from .names import SPLIT, in_tower, normal_form
from .pack import Matrix, Pack
from .shards import padded

Receiver = Callable[[Tensor], None]
Claims = list[tuple[str, Receiver]]  # the name of a tensor, and what takes it

# What a quantized matrix supersedes. The converter and overlays may leave these in the files.
SUPERSEDED = ("weight", "bias", "weight_scale", "weight_scale_inv", "scale")
SLICES = "Only vLLM's NVIDIA model of DeepSeek-V4 has such slices: use an NVIDIA GPU, and a wheel with dsv4-exl3."


class Ledger:
    """Layers ``claim`` tensors, ``close`` accounts for the others, and ``route`` hands them out."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        self._receivers: dict[str, list[Receiver]] = {}
        self._owners: dict[str, str] = {}
        self._dropped: set[str] = set()
        self._arrived: set[str] = set()
        self._renamed = RENAMED.get(pack.config.get("model_type", ""), {})

    def claim(self, owner: str, claims: Claims, elsewhere: Iterable[Layer] = (), copy: bool = False) -> None:
        """``elsewhere`` are the layer's matrices that other ranks hold. A ``copy`` repeats another layer's."""
        for name, receiver in claims:
            if not copy and self._owners.setdefault(name, owner) != owner:
                raise Exl3Error(f"{name} matches both {self._owners[name]} and {owner}. {MISMATCH}")
            self._receivers.setdefault(name, []).append(receiver)
        for layer in elsewhere:
            self._dropped.update(f"{layer.name}.{suffix}" for suffix in (*layer.suffixes, "bias"))

    def close(self, whole: bool, towers: bool) -> None:
        """Refuse a trellis that no layer has claimed, unless it is for a part of the pack that was not built.

        ``whole`` says that the model has all its decoder layers, and ``towers`` that it has its encoders.
        """
        pack = self.pack
        own = {*(layer.name for layer in pack.layers.values()), *pack.tables.values()}
        taken = {name for name in own if f"{name}.trellis" in self._receivers or f"{name}.trellis" in self._dropped}
        built = {pack.block(name) for name in taken} - {None}
        for name in sorted(own - taken):
            expected = towers if in_tower(name) else whole or pack.block(name) in built
            if expected and not pack.is_head(name):  # the converter adds a head to models with tied embeddings
                raise Exl3Error(
                    f"No layer of the model takes {name}.trellis. {SLICES if '.slice.' in name else MISMATCH}"
                )
        unused = {*pack.stored.layers, *pack.stored.tables} - taken
        self._dropped |= {f"{name}.{suffix}" for name in unused for suffix in (*SUFFIXES, "signs", "bias")}
        originals = {normal_form(original, pack.depth) for name in own for original in _originals(name)}
        for stem in {plain.name for plain in pack.plain.values()}:
            if normal_form(stem, pack.depth) in originals:
                self._dropped |= {f"{stem}.{s}" for s in SUPERSEDED if s != "bias" or stem not in taken}

    def route(self, tensors: Iterable[tuple[str, Tensor]], once: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Hand out the claimed tensors, and yield those for the model's own loader. ``once`` refuses repeats."""
        for name, tensor in tensors:
            if name in self._dropped and name not in self._receivers:
                continue
            if once and name in self._arrived:
                raise Exl3Error(f"Two files of the pack hold {name}. Remove the stale one.")
            self._arrived.add(name)
            if name in self._receivers:
                _check_values(name, tensor)
                for receiver in self._receivers[name]:
                    receiver(tensor)
            elif name.rpartition(".")[2] in SUFFIXES:
                raise Exl3Error(
                    f"{name} was not in the pack's headers at start-up. New weights must have the same tensors, "
                    "rates and codebooks; restart the engine to load another pack."
                )
            else:
                old = next((ending for ending in self._renamed if name.endswith(ending)), "")
                yield name.removesuffix(old) + self._renamed.get(old, ""), tensor

    def check_arrived(self) -> None:
        if missing := sorted(self._receivers.keys() - self._arrived):
            raise Exl3Error(
                f"{missing[0]} is in the pack's headers, but was never loaded ({len(missing)} such tensors). "
                "Load the pack with the default load format."
            )


def _check_values(name: str, tensor: Tensor) -> None:
    """Any bits decode, so the zeros that an interrupted download leaves in a file would be served as weights.

    No quantizer writes a tile of zeros, which decodes to a large constant. One tile of each row of tiles is read.
    An output's scale may be zero, as for padding.
    """
    suffix = name.rpartition(".")[2]
    if suffix in ("suh", "svh") and not tensor.half().isfinite().all():
        raise Exl3Error(f"{name} has scales that are not finite in fp16. {ADVICE}")
    hole = suffix == "trellis" and tensor.dim() == 3 and not tensor[:, -1].any(-1).all()
    if hole or (suffix == "suh" and not tensor.any()):
        raise Exl3Error(f"{name} is filled with zeros, at least in part, as after an interrupted download. {ADVICE}")
    if suffix in MULTIPLIERS:  # exllamav3 ignores the value, so other writers may store any
        values = (tensor.long() % 2**32).flatten().tolist()
        if other := next((book for book in MULTIPLIERS if book != suffix and MULTIPLIERS[book] in values), None):
            raise Exl3Error(f"{name} holds the multiplier of {other}, so it marks two codebooks. {ADVICE}")


def _originals(name: str) -> Iterator[str]:
    """The unquantized matrices that the quantized one may have been made from."""
    parent, _, leaf = name.rpartition(".")
    yield name.partition(".slice.")[0]
    yield from (f"{parent}.{fused}" for fused, parts in SPLIT.items() if leaf in parts)


def gather(names: Sequence[str], finish: Callable[[Mapping[str, Tensor]], None]) -> Claims:
    """Claims that call ``finish`` whenever all of these tensors have arrived."""
    held: dict[str, Tensor] = {}
    names = list(dict.fromkeys(names))

    def receive(name: str, tensor: Tensor) -> None:
        held[name] = tensor.clone()  # a weight transfer may reuse its buffer
        if len(held) == len(names):
            finish(held)
            held.clear()

    return [(name, partial(receive, name)) for name in names]


def decoded_weight(
    members: Sequence[Matrix], sizes: Sequence[int], inputs: int, device: torch.device, deliver: Receiver
) -> Claims:
    """Claims that join ``members``, without their padding, into one ordinary weight [outputs, inputs]."""
    for member in members:
        if padded(member.inputs) != padded(inputs):
            raise Exl3Error(f"{member.name} has {member.inputs} inputs, but the model's layer has {inputs}. {MISMATCH}")

    def decode(member: Matrix, held: Mapping[str, Tensor]) -> Tensor:
        def get(suffix: str) -> Tensor:
            return held[f"{member.name}.{suffix}"].to(device)

        if not isinstance(member, Layer):
            return get("weight").float()
        suh, svh = (get(f"{s}h") if f"{s}h" in member.suffixes else unpack_signs(get(s)) for s in ("su", "sv"))
        return reconstruct(get("trellis"), suh, svh, member.codebook) * member.factor

    def finish(held: Mapping[str, Tensor]) -> None:
        deliver(torch.cat([decode(member, held)[:size, :inputs] for member, size in zip(members, sizes, strict=True)]))

    suffixes = [member.suffixes if isinstance(member, Layer) else ("weight",) for member in members]
    return gather([f"{m.name}.{suffix}" for m, own in zip(members, suffixes, strict=True) for suffix in own], finish)


def joined_bias(names: Sequence[str], sizes: Sequence[int], deliver: Receiver) -> Claims:
    """Claims that join the members' biases, without their padding."""

    def finish(held: Mapping[str, Tensor]) -> None:
        deliver(torch.cat([held[name][:size] for name, size in zip(names, sizes, strict=True)]))

    return gather(names, finish)


def decoded_table(
    pack: Pack, name: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, deliver: Receiver
) -> Claims:
    """Claims that decode a quantized embedding table to ``shape`` in the host's memory."""
    tokens, width = pack.stored.tables[name]
    if tokens != shape[0] or not 0 <= width - shape[1] < GROUP:
        raise Exl3Error(
            f"{name}.trellis holds {tokens} tokens of {width} channels, but the model's table is {list(shape)}. "
            f"{MISMATCH}"
        )

    def finish(held: Mapping[str, Tensor]) -> None:
        table = torch.empty(shape, dtype=dtype, device="cpu")
        decode_table(held[f"{name}.trellis"], held[f"{name}.signs"].to(device), table)
        deliver(table)

    return gather([f"{name}.trellis", f"{name}.signs"], finish)
