"""Lets the official CUDA wheel of vLLM run on a CPU: its compiled CPU operators, in plain torch.

For tests only. No sliding window, ALiBi, sinks or soft cap.
"""

import itertools

import torch
import torch.nn.functional as F
import vllm.platforms

# Older releases choose the CPU only if their version says so, and all of them would also find a host's GPU.
vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}

from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel as Int4Kernel  # noqa: E402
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
    assert alibi_slopes is None and not softcap and s_aux is None
    assert sliding_window in (None, -1, (-1, -1))
    starts = query_start_loc.tolist()
    for i, length in enumerate(seq_lens.tolist()):
        start, end = starts[i], starts[i + 1]
        if start == end:
            continue
        blocks = block_table[i, : -(-length // key_cache.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for c in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start)) if causal else None
        q = query[start:end].transpose(0, 1).float()
        output[start:end] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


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
