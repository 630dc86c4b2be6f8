"""Whole checkpoints that are made from the converter's tiny DeepSeek-V4."""

import re

import torch

from tests.engine import dsv4
from tests.engine.exl3_packs import Pack

# Stock's output projection needs DeepGEMM, whose warm-up would compile kernels for every batch size.
DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "1", "VLLM_MOE_USE_DEEP_GEMM": "0", "VLLM_DEEP_GEMM_WARMUP": "skip"}
KEPT_IN_FP8 = re.compile(r"(.*\.(?:attn\.w\w+|indexer\.wq_b|w[123]|main_proj))\.weight")


def as_fp8(pack, **changes):
    """A pack's decoded weights in the form of DeepSeek-V4-Flash-Base: FP8 blocks, with fp32 powers of two as scales."""
    result = Pack(pack.config | {"expert_dtype": "fp8"} | changes)
    for key, tensor in pack.twin.items():
        if match := KEPT_IN_FP8.fullmatch(key):
            blocks = tensor.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scale = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            result.tensors[key] = (blocks / scale).to(torch.float8_e4m3fn).view(tensor.shape)
            result.tensors[f"{match[1]}.scale"] = scale[:, 0, :, 0]
            result.twin[key] = dsv4.dequantize(result.tensors, match[1]).bfloat16()
        else:
            result.plain(key, tensor)
    return result


def with_drafter(pack):
    """A pack's decoded weights, with a DSpark drafter made of layer 0's attention and the rest of layer 1."""
    torch.manual_seed(0)
    hidden, tokens = pack.config["hidden_size"], pack.config["vocab_size"]
    settings = {key: value for key, value in dsv4.CONFIG.items() if key.startswith(("dspark", "n_mtp", "num_nextn"))}
    settings |= {"compress_ratios": [*pack.config["compress_ratios"], 0], "dspark_noise_token_id": tokens - 1}
    result = Pack(pack.config | settings, twin=dict(pack.twin))
    for key, tensor in pack.twin.items():
        if match := re.fullmatch(r"(?:layers\.0\.(?=attn\.)|layers\.1\.(?!attn\.)|(?=norm|hc_head))(.*)", key):
            result.plain(f"mtp.0.{match[1]}", tensor.clone())
    result.dense("mtp.0.main_proj", 2 * hidden, hidden)
    result.norm("mtp.0.main_norm", hidden)
    result.dense("mtp.0.markov_head.markov_w1", 32, tokens)
    result.dense("mtp.0.markov_head.markov_w2", 32, tokens)
    result.dense("mtp.0.confidence_head.proj", hidden + 32, 1)
    return result
