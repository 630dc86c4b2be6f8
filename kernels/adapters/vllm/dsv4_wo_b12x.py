"""VLLM_DSV4_WO_BACKEND=b12x: that library's fused projection, on SM120 and SM121."""

from abc import abstractmethod
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.platforms import current_platform
from vllm.utils.b12x import reuse_packed_weight_storage

from .dsv4_wo import refusal
from .fp8_layers import block_fp8_operands, why_not_block_fp8

if TYPE_CHECKING:
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention

BLOCK = 128
# Only a plan for an exact token count has b12x's fused wo_b (up to 8 tokens) and its tuned tile for wo_a (also at 16).
EXACT_TOKENS = (1, 2, 3, 4, 5, 6, 7, 8, 16)
# Other batches take the smallest of these. Longer ones run in pieces of the last, which bounds the scratch memory.
CAPACITIES = (15, 256, 2048)


def _library(package: str) -> ModuleType:
    capability = current_platform.get_device_capability()
    if capability not in ((12, 0), (12, 1)):
        found = f"SM{capability.to_int()}" if capability else "no GPU"
        raise refusal(f"b12x needs SM120 or SM121, and this is {found}; try 'triton'")
    try:
        from b12x.gemm import wo_projection

        supported = wo_projection.is_supported()
    except ImportError as error:
        raise refusal(f"b12x does not import ({error}); install {package}") from error
    if not supported:
        raise refusal("b12x finds its nvidia-cutlass-dsl missing or too old")
    return wo_projection


@cache
def _plans(caps: Any, cos_sin_dtype: torch.dtype, **heads: int) -> tuple[dict[int, Any], torch.Tensor]:
    """The plans by their most tokens, in rising order, and their scratch. All layers share them."""
    from b12x.gemm import wo_projection
    from b12x.preparation import PreparedCall, prepare_default

    invocation = {
        "operation": "inv_rope",
        "sfb_k_replicated": True,
        "cos_sin_dtype": str(cos_sin_dtype).removeprefix("torch."),
        **heads,
    }
    plans = {}
    for tokens in sorted(EXACT_TOKENS + CAPACITIES):
        dynamic = {"dynamic_tokens": tokens in CAPACITIES}
        plan = wo_projection.plan(replace(caps, max_tokens=tokens), invocation=invocation | dynamic)
        request = plan.request(name=f"dsv4-wo-{plan.handle}", prepare_call=lambda state: PreparedCall(run=lambda: None))
        prepare_default(request)
        plans[tokens] = plan
    (spec,) = plans[CAPACITIES[-1]].scratch_specs()
    return plans, torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)


def _share_storage(layer: LinearBase, packed: Any) -> None:
    """Packing requantizes fp32 scales. Let the layer drop its own weight."""
    weight, scale, _ = block_fp8_operands(layer)
    if packed.values.data_ptr() != weight.data_ptr():
        weight.data = packed.values.as_strided(weight.shape, weight.stride())
        rows = packed.scale_rows.view(torch.float8_e8m0fnu).flatten(0, 1)
        scale.data.copy_(rows[::BLOCK, :: BLOCK // 32])


class B12xWoMethod(LinearMethodBase):
    """The quant method of both wo_a and wo_b, which b12x runs as one."""

    package: str  # what brings b12x

    def __init__(self, attention: "DeepseekV4Attention", vllm_config: VllmConfig) -> None:
        self.library = _library(self.package)
        self.attention = attention
        self.layers = (attention.wo_a, attention.wo_b)
        if vllm_config.lora_config is not None:
            raise refusal("b12x would skip LoRA on wo_a and wo_b; try 'triton'")
        for layer in self.layers:
            if reason := why_not_block_fp8(layer):
                raise refusal(reason)
            if block_fp8_operands(layer)[2] != (BLOCK, BLOCK):
                raise refusal("b12x needs 128 x 128 scale blocks; try 'triton'")
        self.sizes = {
            "groups": attention.n_local_groups,
            "group_width": attention.wo_a.input_size,
            "rank": attention.o_lora_rank,
            "hidden": attention.hidden_size,
        }
        self.heads = {
            "heads_per_group": attention.n_local_heads // attention.n_local_groups,
            "nope_dim": attention.nope_head_dim,
            "rope_dim": attention.rope_head_dim,
        }
        self.loaded: set[LinearBase] = set()
        self.weights: Any = None

    def create_weights(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("the stock method creates the weights of wo_a and wo_b")

    def apply(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("b12x runs wo_a and wo_b together; call _o_proj")

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        self.loaded.add(layer)
        if len(self.loaded) < len(self.layers):
            return
        self.loaded.clear()
        tensors = [t.data for each in self.layers for t in block_fp8_operands(each)[:2]]
        packed = self.library.pack_weights(*tensors, **self.sizes)
        # At TP 2 b12x adds an optional, tiled copy of each weight.
        packed = replace(
            packed, wo_a=replace(packed.wo_a, values_tiled=None), wo_b=replace(packed.wo_b, values_tiled=None)
        )
        self.weights = reuse_packed_weight_storage(self.weights, packed)
        _share_storage(self.layers[0], self.weights.wo_a)
        _share_storage(self.layers[1], self.weights.wo_b)
        self._prepare(layer.weight.device)

    def _prepare(self, device: torch.device) -> None:
        """Called once both layers are packed."""

    @abstractmethod
    def _run(self, o: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """This rank's share of the projection."""

    def project(self, o: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Stands in for the attention layer's `_o_proj`."""
        out, wo_b = self._run(o, positions), self.layers[1]
        if wo_b.reduce_results and wo_b.tp_size > 1:
            return tensor_model_parallel_all_reduce(out)
        return out


class UnplannedB12xMethod(B12xWoMethod):
    """For b12x 1.2.4, which needs no plan: it ignores a binding's scratch."""

    package = "vllm[b12x]"

    def _run(self, o: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if not len(o):
            return o.new_empty(0, self.sizes["hidden"])
        cos_sin_cache = self.attention.rotary_emb.cos_sin_cache
        return self.library.run_inv_rope(o, positions, cos_sin_cache, self.weights, **self.heads)


class PlannedB12xMethod(B12xWoMethod):
    """For the b12x inside FlashInfer, which runs prepared plans in the caller's scratch."""

    package = "flashinfer-python"

    def _prepare(self, device: torch.device) -> None:
        caps = self.library.Caps(device=device, max_tokens=1, **self.sizes)
        cos_sin_dtype = self.attention.rotary_emb.cos_sin_cache.dtype
        self.plans, self.scratch = _plans(caps, cos_sin_dtype, **self.heads)

    def _run(self, o: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        out = o.new_empty(len(o), self.sizes["hidden"])
        for start in range(0, len(o), CAPACITIES[-1]):
            piece = slice(start, start + CAPACITIES[-1])
            plan = next(plan for tokens, plan in self.plans.items() if tokens >= len(out[piece]))
            binding = self.library.bind_inv_rope(
                plan,
                scratch=self.scratch,
                o=o[piece],
                positions=positions[piece].long(),
                cos_sin_cache=self.attention.rotary_emb.cos_sin_cache,
                weights=self.weights,
                **self.heads,
            )
            # Its result lies in the scratch, which the next layer overwrites.
            out[piece] = self.library.run_inv_rope(binding=binding, plan=plan)
        return out
