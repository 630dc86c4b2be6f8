"""EXL3 routed experts, under tensor or expert parallelism. An engine's method adds which of them a rank holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .headers import Layer
from .ledger import Ledger
from .packed import Packed
from .shards import Cut, Member, Shard
from .storage import Exl3Method, add_parameter, add_storage, put, shard_claims, storage

GATE_UP, DOWN = "exl3_gate_up_", "exl3_down_"


class ExpertsMethod(Exl3Method):
    """One layer's method."""

    layers: list[list[Layer]]  # every expert's gate, then up, then down

    def plan(self, layer: Any, held: Sequence[int], hidden: Cut, inner: Cut, biased: bool) -> None:
        """Give the layer storage for the range ``inner`` of the experts ``held``."""
        self.layer, self.biased, self.first_rank = layer, biased, inner.start == 0
        gate, up, down = ([kind[e] for e in held] for kind in self.layers)
        self.shards = {
            GATE_UP: Shard([Member(gate, inner), Member(up, inner)], hidden),
            DOWN: Shard([Member(down, hidden)], inner),
        }
        for prefix, shard in self.shards.items():
            add_storage(layer, shard, prefix)
            if biased:
                add_parameter(layer, f"{prefix}bias", torch.empty(shard.experts, shard.outputs, dtype=torch.float16))

    def claim(self, ledger: Ledger, path: str) -> None:
        every = [stored for kind in self.layers for stored in kind]
        biased = ledger.pack.biases(every, self.biased)
        claims = []
        for prefix, shard in self.shards.items():
            claims += shard_claims(self.layer, shard, prefix)
            for index, member in enumerate(shard.members if biased else ()):
                receive = partial(self._receive_bias, prefix, index)
                claims += [(f"{stored.name}.bias", partial(receive, e)) for e, stored in enumerate(member.layers)]
        ledger.claim(path, claims, elsewhere=every)

    def _receive_bias(self, prefix: str, member: int, expert: int, bias: torch.Tensor) -> None:
        shard = self.shards[prefix]
        cut, first = shard.members[member].outputs, shard.starts[member]
        own = bias.new_zeros(len(cut.blocks))
        if prefix == GATE_UP or self.first_rank:  # the ranks' results are summed
            own[: cut.stop - cut.start] = bias[cut.start : cut.stop]
        put(self.layer, f"{prefix}bias", (expert, slice(first, first + len(own))), own)

    def _packed(self, layer: Any, prefix: str) -> Packed:
        lookup = storage(layer, prefix)
        return self.shards[prefix].packed(lookup)._replace(bias=lookup("bias") if self.biased else None)

    def weights(self, layer: Any) -> tuple[Packed, Packed]:
        """As ``routed_experts`` takes them."""
        return self._packed(layer, GATE_UP), self._packed(layer, DOWN)
