"""Plain torch for the compiled CPU operators that SGLang has no torch code for. They serve one request at a time."""

import importlib

import torch
import torch.nn.functional as F


def copy_kv_cache(pointers, strides, targets, sources):
    assert torch.equal(targets, sources), "only the warm-up, which moves nothing, has a stand-in"


def convolve(x, weight, bias, history):
    """``x`` is [channels, tokens], and ``history`` the tokens before them."""
    inputs = torch.cat([history, x], 1)
    history.copy_(inputs[:, x.shape[1] :])
    return F.silu(F.conv1d(inputs.float(), weight.float()[:, None], bias, groups=len(weight))).to(x.dtype)


def convolve_prompt(x, weight, bias, conv_states, has_initial_state, cache_indices, **_):
    history = conv_states[cache_indices.item()]
    return convolve(x, weight, bias, history if has_initial_state.item() else history.zero_())


def convolve_token(x, conv_states, weight, bias, activation, conv_state_indices):
    return convolve(x.T, weight, bias, conv_states[conv_state_indices.item()]).T


def gates(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, initial_state_indices, **_):
    out, memory = torch.empty_like(v), initial_state[initial_state_indices.item()]
    q, k = (F.normalize(x[0].float(), dim=2).repeat_interleave(v.shape[2] // k.shape[2], 1) for x in (q, k))
    state = memory.float()
    for t in range(len(q)):
        state = state * g[0, t, :, None, None].exp()
        update = (v[0, t] - (state * k[t, :, None]).sum(2)) * beta[0, t, :, None]
        state = state + update[..., None] * k[t, :, None]
        out[0, t] = (state * q[t, :, None]).sum(2) * q.shape[2] ** -0.5
    memory.copy_(state)
    return out, None, None


def delta_rule_token(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, **_):
    return delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, initial_state_indices)[0]


def split_projections(qkvz, ba, key_heads, value_heads, key_size, value_size):
    qkv, z = qkvz.split([2 * key_heads * key_size + value_heads * value_size, value_heads * value_size], 1)
    return qkv, z.unflatten(1, (value_heads, value_size)), *ba.chunk(2, 1)


def norm(x, gain, epsilon):
    return F.rms_norm(x.float(), gain.shape, gain.float(), epsilon).to(x.dtype)


def norm_and_gate(q_gate, k, q_gain, k_gain, epsilon, size, heads):
    q, gate = q_gate.unflatten(1, (heads, 2, size)).unbind(2)
    k = k.unflatten(1, (-1, size))
    return norm(q, 1 + q_gain.float(), epsilon), norm(k, 1 + k_gain.float(), epsilon), gate.contiguous()


def install():
    importlib.import_module("sgl_kernel").copy_all_layer_kv_cache_cpu = copy_kv_cache
    vars(importlib.import_module("sgl_kernel.mamba")).update(
        causal_conv1d_fn_cpu=convolve_prompt,
        causal_conv1d_update_cpu=convolve_token,
        chunk_gated_delta_rule_cpu=delta_rule,
    )
    vars(torch.ops.sgl_kernel).update(
        fused_gdn_gating_cpu=gates,
        fused_sigmoid_gating_delta_rule_update_cpu=delta_rule_token,
        fused_qkvzba_split_reshape_cat_contiguous_cpu=split_projections,
        fused_qk_gemma_rmsnorm_with_gate_cpu=norm_and_gate,
        fused_sigmoid_mul_cpu=lambda x, gate: x.mul_(gate.reshape(x.shape).sigmoid()),
        fused_qk_gemma_rmsnorm_cpu=None,  # these are looked up, and not called
        fused_qkvzba_split_reshape_cat_cpu=None,
    )


def install_in_models():
    def normalize(self, q, k):
        return norm(q, self._q_norm.weight, self._eps), norm(k, self._k_norm.weight, self._eps)

    def norm_then_gate(self, x, z):
        return (norm(x.float(), self.weight, self.eps) * F.silu(z.float())).to(x.dtype)

    importlib.import_module("sglang.kernels.ops.attention.fla.layernorm_gated").RMSNorm.forward = norm_then_gate
    importlib.import_module("sglang.srt.models.minimax_m2").MiniMaxM2QKRMSNorm.forward = normalize


def draft_with_triton():
    """Drafting takes the Triton kernels that SGLang has for Intel's GPUs, and the interpreter runs them."""
    kernels = (f"kernels.ops.speculative.{name}" for name in ("cache_locs", "eagle", "spec_tree"))
    for name in (*kernels, "srt.mem_cache.allocation"):
        vars(importlib.import_module(f"sglang.{name}")).update(_is_cpu=False, _is_xpu=True)
    importlib.import_module("sglang.srt.speculative.eagle_utils")._is_cpu = False  # the mask that Triton reads
