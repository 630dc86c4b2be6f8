"""The b12x back end against the real package, on a CPU.

Its packing, plans, bindings and every check of shapes and types run. What needs an SM12x is replaced: the test that
a tensor is on a GPU, compiling, and the launches, for which plain torch computes from b12x's own packed operands.
"""

import sys
from types import SimpleNamespace

import torch

from .dsv4_support import engine_config
from .dsv4_wo_projection import attention_layers, project, refusal, weight_bytes
from .vllm_support import tensor_parallel


def emulate(o, positions, cos_sin, wo_a, wo_b, groups):
    """``wo_a`` and ``wo_b`` are b12x's (values, scale_rows)."""
    from b12x.gemm._shared.wo_mxfp8 import dequantize_mxfp8_rows_torch as dequantize
    from vllm.forkq_kernels.inverse_rope import inverse_rope_reference

    x = inverse_rope_reference(o, positions, cos_sin).reshape(len(o), groups, -1).float()
    first = dequantize(*wo_a).reshape(-1, x.shape[2], groups)
    return (torch.einsum("tgk,rkg->tgr", x, first).flatten(1) @ dequantize(*wo_b).T).bfloat16()


def replace_fused_operator(shared, log):
    """b12x 1.2.4 runs everything in one torch operator."""
    schema = torch.ops.b12x.wo_projection_inv_rope_mxfp8_fused.default._schema

    def fused(*values):
        got = SimpleNamespace(**dict(zip((argument.name for argument in schema.arguments), values, strict=True)))
        log.append(("run", len(got.o)))
        operands = (got.wo_a_values, got.wo_a_scale_rows), (got.wo_b_values, got.wo_b_scale_rows)
        return emulate(got.o, got.positions, got.cos_sin_cache, *operands, got.groups)[..., None]

    torch.ops.b12x.wo_projection_inv_rope_mxfp8_fused = fused


def replace_prepared_kernels(shared, log):
    """Later versions compile a plan's kernels when it is prepared, and run in the caller's scratch."""
    import b12x.preparation as preparation
    from b12x.gemm.wo_projection import _preparation, api

    def prepare_default(request):
        plan, query = request.plan, request.plan.query
        assert isinstance(request, preparation.PreparationRequest)
        plan.contract.validate_query(query, None)
        sizes = {name: getattr(query, name) for name in ("max_tokens", "groups", "group_width", "rank", "hidden")}
        caps = api.Caps(device="cpu", **sizes)
        scratch = shared._materialize_wo_projection_scratch(caps, config=api.WoProjectionConfig(backend="mxfp8"))
        state = _preparation._PreparedWO(scratch, query, None, None, None, None)
        assert isinstance(request.prepare_call(state), preparation.PreparedCall)
        plan._install(SimpleNamespace(state=state, scratch=scratch.scratch_specs(), closed=False))
        log.append(("prepare", query.max_tokens))

    def run_inv_rope(self, binding, stream):
        weights = binding.weights
        log.append(("run", (len(binding.o), not self.query.dynamic_tokens)))
        operands = [(packed.values, packed.scale_rows) for packed in (weights.wo_a, weights.wo_b)]
        result = emulate(binding.o, binding.positions, binding.cos_sin_cache, *operands, weights.groups)
        return binding.output[:, :, 0].copy_(result)

    preparation.prepare_default = prepare_default
    _preparation._PreparedWO.run_inv_rope = run_inv_rope
    api.require_prepared = lambda plan, component, device: plan.prepared.state


def on_a_pretended_sm12x(log):
    from b12x.gemm import wo_projection
    from b12x.gemm._shared import wo_mxfp8 as shared

    assert wo_projection.is_supported() is False
    wo_projection.is_supported = lambda: True
    shared._check_gpu_tensor = lambda name, tensor: None
    planned = hasattr(wo_projection, "WoProjectionQuery")
    (replace_prepared_kernels if planned else replace_fused_operator)(shared, log)


def backend(group, folder, tensors, o, positions, batches):
    log, results, rank = [], {}, group["rank"]
    on_a_pretended_sm12x(log)
    config = engine_config(folder, drafter=True)
    options = {"attention": "flashinfer-sm120", "capability": (12, 1)}
    with tensor_parallel(**group, config=config):
        layers = attention_layers(config, tensors, **options) | attention_layers(config, tensors, True, **options)
        log.append(("loaded", len(layers)))
        for name, attention in layers.items():
            packed = attention.wo_a.quant_method.weights
            results["flashinfer-sm120", name] = {
                "outputs": [project(attention, o[:tokens], positions[:tokens], rank) for tokens in batches],
                "cos_sin": attention.rotary_emb.cos_sin_cache,
                "weight_bytes": weight_bytes(attention),
                "shares_weights": packed.wo_a.values.data_ptr() == attention.wo_a.weight.data_ptr()
                and packed.wo_b.values.data_ptr() == attention.wo_b.weight.data_ptr(),
                "state": {
                    "wo_b.weight": attention.wo_b.weight.data,
                    "wo_b.scale": attention.wo_b.weight_scale_inv.data,
                },
            }
            attention.wo_b.reduce_results = False
            results["flashinfer-sm120", name]["unreduced"] = project(attention, o[:2], positions[:2], rank)
    return results, log


def refusal_on_sm12x(group, missing=False, **arguments):
    on_a_pretended_sm12x([])
    if missing:
        sys.modules["b12x.gemm"] = None
    return refusal(group, capability=(12, 0), **arguments)
