"""EXL3 linear layers, of any parallelism, and heads. An engine's methods add only how it divides a layer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from .format import TILE
from .headers import Layer
from .ledger import Ledger, joined_bias
from .pack import Matrix, member_cuts, member_sizes
from .packed import Packed, Run
from .shards import Cut, Member, Shard
from .storage import Exl3Method, add_parameter, add_storage, put, shard_claims, write


def exl3_linear(
    x: torch.Tensor,
    trellises: list[torch.Tensor],
    codebooks: str,
    suh: torch.Tensor,
    svh: torch.Tensor,
    starts: list[int],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    from .serving import linear  # needs Triton

    runs, column = [], 0
    for trellis, codebook in zip(trellises, codebooks.split(), strict=True):
        runs.append(Run(trellis, codebook, column))
        column += trellis.shape[2] * TILE
    return linear(x, Packed(tuple(runs), suh, svh, tuple(starts)), bias, dtype)


def exl3_linear_fake(
    x: torch.Tensor,
    trellises: list[torch.Tensor],
    codebooks: str,
    suh: torch.Tensor,
    svh: torch.Tensor,
    starts: list[int],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    return x.new_empty(x.shape[0], svh.shape[1], dtype=dtype)


def output_parts(layer: Any) -> list[int]:
    """The sizes of the parts of a layer's output, such as q, k and v, over all ranks and without replicas."""
    if hasattr(layer, "total_num_kv_heads"):
        heads, kv_heads = layer.total_num_heads, layer.total_num_kv_heads
        return [heads * layer.head_size, kv_heads * layer.head_size, kv_heads * layer.v_head_size]
    return list(getattr(layer, "output_sizes", [layer.output_size]))


class DenseMethod(Exl3Method):
    """One layer's method. `members` are its matrices, of which some may be bf16."""

    operator: Callable[..., torch.Tensor]  # `exl3_linear`, as the engine has registered it

    def __init__(self, members: Sequence[Matrix], padded_values: bool = False) -> None:
        self.members, self.padded_values = members, padded_values
        self.copy = False  # whether the layer repeats the matrices of other layers
        self.cuts: list[tuple[int, Cut]] = []  # this rank's outputs in order: each a member, and a range of it
        self.plain: dict[int, tuple[int, int]] = {}  # for the cuts of bf16 members, their rows in `exl3_plain`

    def plan(self, layer: Any, inputs: Cut, parts: list[Cut], dtype: torch.dtype) -> None:
        """Give the layer storage for this rank's ``inputs`` and its share of each part of the outputs."""
        if self.padded_values:
            parts[2] = Cut(*(edge // layer.v_head_size * layer.head_size for edge in parts[2]))

        self.sizes = member_sizes(self.members, [part.size for part in parts])
        self.cuts = member_cuts(self.sizes, parts)
        quantized, rows = [], 0
        for index, (member, cut) in enumerate(self.cuts):
            if isinstance(stored := self.members[member], Layer):
                quantized.append(Member([stored], cut))
            else:
                self.plain[index] = rows, (rows := rows + cut.stop - cut.start)
        self.hold(layer, Shard(quantized, inputs))
        if self.plain:
            add_parameter(layer, "exl3_plain", torch.empty(rows, inputs.stop - inputs.start, dtype=dtype))

    def hold(self, layer: Any, shard: Shard) -> None:
        self.layer, self.shard = layer, shard
        self.trellises = [f"exl3_trellis{index}" for index in range(len(shard.runs))]
        self.codebooks = " ".join(run.codebook for run in shard.runs)
        self.starts = list(shard.starts)
        self.whole = not (self.plain or self.padded_values) and shard.outputs == sum(
            stop - start for start, stop in shard.columns
        )
        add_storage(layer, shard)

    def claim(self, ledger: Ledger, path: str) -> None:
        claims = shard_claims(self.layer, self.shard)
        for index in self.plain:
            claims.append((f"{self.members[self.cuts[index][0]].name}.weight", partial(self._receive_plain, index)))
        if biases := ledger.pack.biases(self.members, self.layer.bias is not None):
            vars(self.layer.bias).update(weight_loader=write)
            claims += joined_bias(biases, self.sizes, self._receive_bias)
        ledger.claim(path, claims, [m for m in self.members if isinstance(m, Layer)], self.copy)

    def _receive_plain(self, index: int, weight: torch.Tensor) -> None:
        cut, inputs = self.cuts[index][1], self.shard.inputs
        put(
            self.layer,
            "exl3_plain",
            slice(*self.plain[index]),
            weight[cut.start : cut.stop, inputs.start : inputs.stop],
        )

    def _receive_bias(self, bias: torch.Tensor) -> None:
        starts = list(accumulate(self.sizes, initial=0))
        pieces = [bias[starts[member] :][cut.start : cut.stop] for member, cut in self.cuts]
        put(self.layer, "bias", slice(None), torch.cat(pieces))

    def product(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """Padding included. `x` is [rows, inputs] or [rows, members, inputs]."""
        return self.operator(
            x,
            [getattr(layer, name) for name in self.trellises],
            self.codebooks,
            layer.exl3_suh,
            layer.exl3_svh,
            self.starts,
            bias,
            dtype,
        )

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        rows, dtype = x.reshape(-1, x.shape[-1]), dtype or x.dtype
        if self.whole:
            y = self.product(layer, rows, bias, dtype)
        else:
            y = self.product(layer, rows, None, dtype)
            pieces = [y[:, start:stop] for start, stop in self.shard.columns]
            for index, (start, stop) in self.plain.items():
                pieces.insert(index, F.linear(rows.to(dtype), layer.exl3_plain[start:stop].to(dtype)))
            if self.padded_values:
                pieces[2] = pieces[2].unflatten(1, (-1, layer.head_size))[..., : layer.v_head_size].flatten(1)
            y = self.widen(torch.cat(pieces, 1))
            y = y if bias is None else y + bias
        return y.view(*x.shape[:-1], y.shape[1])

    def widen(self, y: torch.Tensor) -> torch.Tensor:
        return y


class HeadMethod(DenseMethod):
    """A `ParallelLMHead`, whose shards of the vocabulary may start anywhere."""

    def __init__(self, stored: Layer) -> None:
        super().__init__([stored])
        self.stored = stored

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        stored, tokens = self.stored, layer.shard_indices
        start, stop = tokens.org_vocab_start_index, tokens.org_vocab_end_index
        member = Member([stored], Cut(start, stop, layer.org_vocab_size))
        self.padding = output_partition_sizes[0] - (stop - start)
        self.hold(layer, Shard([member], Cut.share(input_size), overlap=True))
        self.whole = self.whole and not self.padding

    def release(self, layer: Any) -> None:
        """Drop the storage of a head that its model has tied to the embeddings, which are exact."""
        for name in ("exl3_suh", "exl3_svh", *self.trellises):
            delattr(layer, name)

    def claim(self, ledger: Ledger, path: str) -> None:
        ledger.claim(path, shard_claims(self.layer, self.shard))

    def widen(self, y: torch.Tensor) -> torch.Tensor:
        return F.pad(y, (0, self.padding)) if self.padding else y
