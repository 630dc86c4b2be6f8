"""EXL3 linear layers, of any parallelism, and heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Parameter
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.utils.torch_utils import direct_register_custom_op

from ....exl3.format import TILE, Exl3Error
from ....exl3.headers import Catalog
from ....exl3.packed import Packed, Run
from ....exl3.shards import Cut, Member, Shard, cut_members, padded
from .loading import add_inlets, add_storage, bypasses_loaders, storage

QKV: dict[Any, int] = {"q": 0, "k": 1, "v": 2}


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
    from ....exl3.linear import linear  # needs Triton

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


# One opaque operator, since the number of rows decides which kernels run.
direct_register_custom_op("exl3_linear", exl3_linear, fake_impl=exl3_linear_fake)


class Exl3LinearMethod(LinearMethodBase):
    """One layer's method. `names` are its matrices, of which some may be bf16."""

    def __init__(self, catalog: Catalog, names: list[str]) -> None:
        self.catalog, self.names = catalog, names
        self.may_stay_empty = bypasses_loaders()
        self.sources: list[int] = []  # for each member, its matrix's first part
        self.plain: dict[int, tuple[int, Cut]] = {}  # bf16 parts: first row, and cut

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
        ranks = input_size // input_size_per_partition
        inputs = Cut.share(input_size, layer.tp_rank % ranks, ranks)
        ranks = output_size // sum(output_partition_sizes)
        parts = []
        for index, size in enumerate(output_partition_sizes):
            copies = getattr(layer, "num_kv_head_replicas", 1) if index else 1
            shares, rank = ranks // copies, layer.tp_rank % ranks // copies
            parts.append(Cut.share(size * shares, rank, shares))

        layers = [self.catalog.layers.get(name) for name in self.names]
        found = [stored for stored in layers if stored is not None]
        if len(layers) > len(parts) or len(found) < len(layers) < len(parts):
            raise Exl3Error(
                f"{found[0].name}.trellis is one of {len(layers)} matrices of "
                f"{layer.prefix}, which do not line up with its {len(parts)} parts."
            )
        if len(found) == len(layers):
            members = cut_members(found, parts)
        else:
            members, rows = [], 0
            for index, (stored, part) in enumerate(zip(layers, parts, strict=True)):
                if stored is None:
                    self.plain[index] = rows, part
                    rows += part.stop - part.start
                else:
                    members.append((index, Member([stored], part)))
        self.sources = [source for source, _ in members]
        self.hold(layer, Shard([member for _, member in members], inputs))
        add_inlets(layer, self.catalog, found, partial(self.receive, layer))
        if self.plain:
            weight = torch.empty(rows, input_size_per_partition, dtype=params_dtype)
            layer.weight = Parameter(weight, requires_grad=False)
            vars(layer.weight).update(weight_loader=partial(self.receive, layer, "weight"))

    def hold(self, layer: Any, shard: Shard) -> None:
        self.shard = shard
        self.trellises = [f"exl3_trellis{index}" for index in range(len(shard.runs))]
        self.codebooks = " ".join(run.codebook for run in shard.runs)
        self.starts = list(shard.starts)
        self.whole = not self.plain and shard.outputs == sum(stop - start for start, stop in shard.columns)
        add_storage(layer, shard)
        # LoRA and MLA learn a quantized layer's device from this name.
        layer.register_buffer("qweight", torch.empty(0), persistent=False)
        if len(shard.members) == 1:
            size = shard.members[0].outputs.size
            layer.weight_loader = partial(load_bias, layer.weight_loader, size)

    def receive(self, layer: Any, suffix: str, param: Parameter, tensor: torch.Tensor, shard_id: Any = None) -> None:
        part = shard_id[0] if isinstance(shard_id, tuple) else shard_id or 0
        part = QKV.get(part, part)
        if part in self.plain:
            row, cut = self.plain[part]
            rows = tensor[cut.start : cut.stop]
            layer.weight.data[row : row + len(rows)] = rows
        for member, source in enumerate(self.sources):
            if source == part:
                self.shard.load(storage(layer), member, 0, suffix, tensor)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.shard.check_loaded(self.may_stay_empty)

    def product(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """Padding included. `x` is [rows, inputs] or [rows, members, inputs]."""
        return torch.ops.vllm.exl3_linear(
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
            for index, (row, cut) in self.plain.items():
                weight = layer.weight[row : row + cut.stop - cut.start]
                pieces.insert(index, F.linear(rows.to(dtype), weight.to(dtype)))
            y = self.widen(torch.cat(pieces, 1))
            y = y if bias is None else y + bias
        return y.view(*x.shape[:-1], y.shape[1])

    def widen(self, y: torch.Tensor) -> torch.Tensor:
        return y


class Exl3HeadMethod(Exl3LinearMethod):
    """A `ParallelLMHead`, whose shards of the vocabulary may start anywhere."""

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
        stored, tokens = self.catalog.layers[self.names[0]], layer.shard_indices
        start, stop = tokens.org_vocab_start_index, tokens.org_vocab_end_index
        member = Member([stored], Cut(start, stop, layer.org_vocab_size))
        self.sources = [0]
        self.padding = output_partition_sizes[0] - (stop - start)
        self.may_stay_empty = True  # a drafter's head, which the target's replaces
        self.hold(layer, Shard([member], Cut.share(input_size), overlap=True))
        self.whole = self.whole and not self.padding
        add_inlets(layer, self.catalog, [stored], partial(self.receive, layer))

    def widen(self, y: torch.Tensor) -> torch.Tensor:
        return F.pad(y, (0, self.padding)) if self.padding else y


def load_bias(load: Callable[..., None], size: int, param: Parameter, tensor: torch.Tensor, *shard_id: Any) -> None:
    """exllamav3 pads a bias like its weight, which the stock loaders do not expect."""
    load(param, tensor[:size] if len(tensor) == padded(size) else tensor, *shard_id)
