"""One model's view of a pack: which stored matrices make up each of its layers."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from .architectures import output_factor, text_config
from .format import CODEBOOKS, Exl3Error
from .headers import ADVICE, FLOATS, MISMATCH, Catalog, Layer
from .names import HEAD, SPLIT, Index, in_drafter, in_tower, layer_number, normal_form
from .shards import Cut, padded

ROUTING_BIAS = ".e_score_correction_bias"
MTP_PARTS = {"eh_proj", "enorm", "hnorm"}  # what an MTP layer has, and a decoder layer has not

logger = logging.getLogger(__name__)


class Plain(NamedTuple):
    """A matrix that is stored as an ordinary ``.weight``. The converter may have padded it too."""

    name: str
    inputs: int
    outputs: int
    dtype: str


Matrix = Layer | Plain


class Pack:
    """The matrices of the main model or, with ``drafter``, of its MTP layers. ``config`` is the pack's config.json."""

    def __init__(self, catalog: Catalog, config: Mapping[str, Any], drafter: bool = False) -> None:
        self.stored, self.config = catalog, config
        self.depth: int = text_config(config).get("num_hidden_layers") or 1 << 30

        def own(name: str) -> bool:
            return in_drafter(name, self.depth) == drafter

        layers = {
            name: layer._replace(factor=output_factor(config, name))
            for name, layer in catalog.layers.items()
            if own(name)
        }
        _check_markers(layers.values(), (config.get("quantization_config") or {}).get("codebook"))
        if not drafter:
            _check_depth(catalog, self.depth)
        self.layers = Index(layers, self.depth)
        self.tables = Index({name: name for name in catalog.tables if own(name)}, self.depth)
        shapes = {name: catalog.tensors[f"{name}.weight"].shape for name in catalog.weights if own(name)}
        plain = {name: Plain(name, shape[1], shape[0], catalog.weights[name]) for name, shape in shapes.items()}
        self.plain = Index(plain, self.depth)
        self.catalog = Catalog(self.layers)
        self._routing_biases = {self.block(n): n for n in catalog.tensors if n.endswith(ROUTING_BIAS) and own(n)}

    def add_names(self, rename: Callable[[str], str | None]) -> None:
        """Know each matrix by the engine's name too. ``rename`` takes and gives names of tensors."""
        indexes: tuple[Index[Any], ...] = self.layers, self.tables, self.plain
        for index in indexes:
            renamed = ((rename(f"{name}.weight") or "", entry) for name, entry in index.items())
            index.update({new.removesuffix(".weight"): entry for new, entry in renamed if new.endswith(".weight")})

    @property
    def has_head(self) -> bool:
        """If so, exllamav3 uses it, whatever config.json says about tied embeddings."""
        return HEAD in self.layers or HEAD in self.plain

    def is_head(self, name: str) -> bool:
        return normal_form(name, self.depth) == HEAD

    def member_names(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
        """The names of a linear layer's matrices. ``fused`` lists the parts of the layers that the engine fuses."""
        leaf = prefix.rpartition(".")[2]
        choices = [
            [prefix.removesuffix(leaf) + part for part in table[leaf]] for table in (fused, SPLIT) if leaf in table
        ]
        if text_config(self.config).get("attention_k_eq_v"):  # in such layers the keys are also the values
            choices += [[*names[:2], names[1]] for names in choices if len(names) == 3]
        choices.append([prefix])

        def rank(names: list[str]) -> tuple[int, ...]:
            """The first of the best is taken. A fused ``w1`` looks like its own first part, so more parts win."""
            quantized, plain = ([name in index for name in names] for index in (self.layers, self.plain))
            return len(names) if all(quantized) else 0, any(quantized), all(plain), any(plain)

        return max(choices, key=rank)

    def members(self, names: Sequence[str]) -> list[Matrix]:
        """The matrices of one layer; none if the pack has none of them. A trellis supersedes a weight of its name."""
        found = [self.layers.find(name) or self.plain.find(name) for name in names]
        present = [matrix for matrix in found if matrix is not None]
        if any(isinstance(matrix, Layer) for matrix in present):
            self.catalog.all_or_none([name for name, m in zip(names, found, strict=True) if not is_float(m)])
        elif present and len(present) < len(names):
            raise Exl3Error(f"{names[found.index(None)]}.weight is missing, and {present[0].name} needs it. {ADVICE}")
        return present

    def experts(self, prefix: str, count: int, kinds: Sequence[str]) -> list[list[Layer]]:
        """Each expert's matrix of each kind, such as gate, up and down; none if these experts are not EXL3."""
        found = self.catalog.all_or_none([f"{prefix}.{expert}.{kind}" for kind in kinds for expert in range(count)])
        if not found:
            self._refuse_stand_in(prefix, [layer for layer in self.layers_beside(prefix) if ".experts." in layer.name])
        return [found[start : start + count] for start in range(0, len(found), count)]

    def check_unmatched(self, prefix: str, inputs: int, outputs: Sequence[int]) -> None:
        """Refuse a linear layer that no name matches, if only a trellis could fill it, before it takes any memory."""
        shapes = {(padded(inputs), padded(size)) for size in (*outputs, sum(outputs))}
        ordinary = (
            m for m in self.plain.values() if self.block(m.name) == self.block(prefix) and m.name not in self.layers
        )
        if not any((padded(m.inputs), padded(m.outputs)) in shapes for m in ordinary):
            self._refuse_stand_in(prefix, [m for m in self.layers_beside(prefix) if (m.inputs, m.outputs) in shapes])

    def biases(self, members: Sequence[Matrix], wanted: bool) -> list[str]:
        """The names of the members' biases, if they have any. ``wanted`` says whether the model's layer has one."""
        names = [f"{member.name}.bias" for member in members]
        found = [name for name in names if name in self.stored.tensors]
        if found and not wanted:
            raise Exl3Error(f"The model has no place for {found[0]}. {MISMATCH}")
        if found and (missing := [name for name in names if name not in found]):
            raise Exl3Error(f"{missing[0]} is missing, though {found[0]} is there. {ADVICE}")
        return found

    def routing_bias(self, name: str) -> str | None:
        """The tensor for the parameter ``name``, a router's bias. The converter and the engines each move it."""
        return self._routing_biases.get(self.block(name))

    def layers_beside(self, prefix: str) -> list[Layer]:
        """The trellises of the same decoder layer."""
        number = self.block(prefix)
        return [] if number is None else [m for m in self.layers.values() if self.block(m.name) == number]

    def block(self, name: str) -> int | None:
        """The number of the decoder layer that ``name`` belongs to."""
        return None if in_tower(name) else layer_number(normal_form(name, self.depth))

    def _refuse_stand_in(self, prefix: str, candidates: Sequence[Layer]) -> None:
        if candidates:
            raise Exl3Error(
                f"The pack has no tensor that is named like the model's {prefix}, though it has "
                f"{candidates[0].name}.trellis. {MISMATCH}"
            )


def _check_markers(layers: Collection[Layer], codebook: str | None) -> None:
    """The codebook 3inst has no marker, so a matrix that has lost its marker would decode to noise."""
    if codebook and codebook not in CODEBOOKS:
        raise Exl3Error(
            f"config.json names the EXL3 codebook {codebook!r}, which is not supported. Use a pack that was "
            f"converted with one of {', '.join(CODEBOOKS)}."
        )
    bare = [layer for layer in layers if layer.codebook == "3inst"]
    if bare and codebook in ("mcg", "mul1"):
        raise Exl3Error(
            f"{bare[0].name}.{codebook} is missing, though config.json names that codebook. {ADVICE} If the pack "
            "mixes codebooks on purpose, remove `codebook` from its quantization_config."
        )
    if codebook and layers and all(layer.codebook != codebook for layer in layers):
        logger.warning(
            "config.json names the EXL3 codebook %s, but no matrix has it. Each is read by its own marker. If the "
            "model's text is noise, the pack is damaged.",
            codebook,
        )
    if 0 < len(bare) < len(layers):
        logger.warning(
            "%d of this EXL3 pack's %d matrices, such as %s, have no codebook marker and are read as 3inst. Unless "
            "the pack mixes codebooks on purpose, it is damaged.",
            len(bare),
            len(layers),
            bare[0].name,
        )


def _check_depth(catalog: Catalog, depth: int) -> None:
    """Some models number their MTP layers on from the last decoder layer. Nothing else beyond it is a leftover."""
    mtp = {layer_number(name) for name in catalog.tensors if MTP_PARTS.intersection(name.split("."))}
    for name in catalog.layers:
        if in_drafter(name, depth) and "mtp" not in name.split(".") and layer_number(name) not in mtp:
            raise Exl3Error(f"config.json gives the model {depth} layers, but the pack has {name}.trellis. {MISMATCH}")


def is_float(matrix: Matrix | None) -> bool:
    return isinstance(matrix, Plain) and matrix.dtype in FLOATS


def is_padded(members: Sequence[Matrix], inputs: int, outputs: int) -> bool:
    """Whether these are unquantized matrices that the converter has padded beyond the size of their layer."""
    aligned = all(is_float(m) and (m.inputs, m.outputs) == (padded(inputs), padded(m.outputs)) for m in members)
    return aligned and sum(member.inputs * member.outputs for member in members) > inputs * outputs


def member_sizes(members: Sequence[Matrix], parts: Sequence[int]) -> list[int]:
    """How many outputs each matrix has without its padding, in a layer whose outputs are made of ``parts``."""
    total, stored = sum(parts), [member.outputs for member in members]
    for sizes in [parts] if len(parts) == len(members) else [stored, [total // len(members)] * len(members)]:
        if sum(sizes) == total and list(map(padded, sizes)) == list(map(padded, stored)):
            return list(sizes)
    raise Exl3Error(
        f"{' and '.join(member.name for member in members)} have {stored} outputs, but the model's layer has "
        f"{list(parts)}. {MISMATCH}"
    )


def member_cuts(sizes: Sequence[int], parts: Sequence[Cut]) -> list[tuple[int, Cut]]:
    """A rank's share of each part, as ranges of the matrices, which have ``sizes``: each with its matrix's index."""
    cuts: list[tuple[int, Cut]] = []
    for offset, part in zip(accumulate((part.size for part in parts), initial=0), parts, strict=False):
        for index, (first, size) in enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)):
            start, stop = max(offset + part.start - first, 0), min(offset + part.stop - first, size)
            if start < stop:
                if cuts and (cuts[-1][0], cuts[-1][1].stop) == (index, start):
                    start = cuts.pop()[1].start
                cuts.append((index, Cut(start, stop, size)))
    return cuts
