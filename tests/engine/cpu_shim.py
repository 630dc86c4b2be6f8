"""Lets the official CUDA wheel of vLLM run on a CPU: its compiled CPU operators, in plain torch.

For tests only. No ALiBi, no MLA, and no speculative decoding with gated delta networks.
"""

import itertools

import torch
import torch.nn.functional as F
import vllm.platforms

# Older releases choose the CPU only if their version says so, and all of them would also find a host's GPU.
vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}

from scenarios import routers  # noqa: E402
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel as Int4Kernel  # noqa: E402
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention  # noqa: E402
from vllm.utils.torch_utils import async_tensor_h2d  # noqa: E402
from vllm.v1.attention.backends.cpu_attn import ops  # noqa: E402


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    rows = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, offset] = key[rows]
    value_cache[block, :, offset] = value[rows]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    block_table,
    alibi_slopes=None,
    softcap=0,
    s_aux=None,
    sliding_window=None,
    **_,
):
    assert alibi_slopes is None
    window = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window or 0  # a tuple in 0.23
    starts = query_start_loc.tolist()
    for i, length in enumerate(seq_lens.tolist()):
        start, end = starts[i], starts[i + 1]
        if start == end:
            continue
        blocks = block_table[i, : -(-length // key_cache.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for c in (key_cache, value_cache))
        q = query[start:end].transpose(0, 1).float()
        k, v = (tensor.repeat_interleave(len(q) // len(k), 0) for tensor in (k, v))
        scores = q @ k.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores.masked_fill_((distance < 0) & bool(causal) | (distance.abs() >= window) & (window > 0), -torch.inf)
        if s_aux is not None:  # a sink takes its share of the attention, and has no value
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, end - start, 1)], 2)
        output[start:end] = (scores.softmax(2)[..., :length] @ v).transpose(0, 1)


def gated_delta_net(layer, metadata, mixed_qkv, b, a, out):
    """The short convolution and the gated delta rule, one token at a time."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    history, memory = layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].mT, layer.kv_cache[1]
    decay = torch.exp(-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias))
    kernel = layer.conv1d.weight.float().view(mixed_qkv.shape[1], 1, -1)
    for i, (start, end) in enumerate(itertools.pairwise(metadata.non_spec_query_start_loc.tolist())):
        slot = metadata.non_spec_state_indices_tensor[i]
        if i >= metadata.num_decodes and not metadata.has_initial_state[i]:
            history[slot] = memory[slot] = 0
        inputs = torch.cat([history[slot], mixed_qkv[start:end].T], 1)
        history[slot] = inputs[:, end - start :]
        mixed = F.silu(F.conv1d(inputs.float(), kernel, groups=len(kernel))).T.contiguous()
        q, k, v = (tensor[0] for tensor in layer.rearrange_mixed_qkv(mixed))
        q, k = (F.normalize(tensor, dim=2).repeat_interleave(v.shape[1] // k.shape[1], 1) for tensor in (q, k))
        state = memory[slot].float()
        for t in range(end - start):
            state = state * decay[start + t, :, None, None]
            update = (v[t] - (state * k[t, :, None]).sum(2)) * b[start + t, :, None].float().sigmoid()
            state = state + update[..., None] * k[t, :, None]
            out[start + t] = (state * q[t, :, None]).sum(2) * q.shape[2] ** -0.5
        memory[slot] = state


def map_slots(query_start_loc, positions, block_table, out, block_size):
    starts = query_start_loc.tolist()
    for i, (start, end) in enumerate(itertools.pairwise(starts)):
        p = positions[start:end]
        out[start:end] = block_table[i, p // block_size].long() * block_size + p % block_size


def block_fp8_linear(self, layer, x, bias=None, **_):
    (block_n, block_k), (n, k) = self.weight_group_shape, layer.weight.shape
    scale = layer.weight_scale_inv.float().repeat_interleave(block_n, 0).repeat_interleave(block_k, 1)
    return F.linear(x, (layer.weight.float() * scale[:n, :k]).to(x.dtype), bias)


def int4_linear(self, layer, x, bias=None):
    """Symmetric GPTQ: eight nibbles to a word along the input, the lowest first, offset by 8."""
    words, scales = getattr(layer, self.w_q_name).data, getattr(layer, self.w_s_name).data
    assert not self.config.zero_points
    levels = torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], 1).flatten(0, 1) - 8
    weight = levels * scales.float().repeat_interleave(len(levels) // len(scales), 0)
    return F.linear(x, weight.T.to(x.dtype), bias)


def not_compiled(*_, **__):
    raise RuntimeError("compiled operator called; pass custom_ops=['none']")


ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
ops.cpu_attn_reshape_and_cache = write_cache
ops.cpu_attention_with_kv_cache = attend
routers.use_plain_torch()
# With these, vLLM would pack the convolution's weights for its compiled operator.
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
gdn_attention._cpu_gdn_attention_nonspec = gated_delta_net
Int4Kernel.process_weights_after_loading = lambda self, layer: None
Int4Kernel.apply_weights = int4_linear
if async_tensor_h2d.__defaults__ and async_tensor_h2d.__defaults__[-1] is True:  # 0.23 pins memory without a driver
    async_tensor_h2d.__defaults__ = (*async_tensor_h2d.__defaults__[:-1], False)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):  # looked up at construction up to 0.28
    if not hasattr(torch.ops._C, name):
        setattr(torch.ops._C, name, not_compiled)

try:
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel as Fp8Kernel
except ImportError:
    pass
else:  # the stock one needs AMX
    Fp8Kernel.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
    Fp8Kernel.process_weights_after_loading = lambda self, layer: None
    Fp8Kernel.apply_weights = block_fp8_linear
