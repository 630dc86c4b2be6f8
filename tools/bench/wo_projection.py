"""DeepSeek-V4-Flash's output projection on one rank, beside the read floor, unfused torch and vLLM's DeepGEMM path."""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch

from bench.fp8_weights import Weight, random_weight, relative_error, try_peer
from bench.timing import check_target, cold_copies, interleaved_us, print_table, read_floor_us, require_gpu
from forkq_kernels import block_fp8
from forkq_kernels.device import gpu_of
from forkq_kernels.inverse_rope import inverse_rope_reference

Projection = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # of o, positions and cos_sin
Measured = tuple[dict[int, dict[str, float]], float]  # each path's time by tokens, and the read floor

HIDDEN, HEADS, HEAD, ROPE, GROUPS, RANK = 4096, 64, 512, 64, 8, 1024
WIDTH, BLOCK, POSITIONS = HEADS * HEAD // GROUPS, (128, 128), 8192
# By TP. 17 and 24 show whether `auto` changes over at the right size.
TOKENS: dict[int, tuple[int, ...]] = {1: (1, 2, 4, 6, 8, 12, 16, 17, 24, 32, 64, 96, 128, 256, 512, 2048, 8192)}
TOKENS |= dict.fromkeys((2, 4, 8), (1, 8, 16, 17, 24, 32, 64, 512, 8192))
REPLAYS = 121  # with 31, two paths that call the same function could differ by 3%


def triton(wo_a: Weight, wo_b: Weight) -> Projection:
    def project(o: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
        return block_fp8.matmul(block_fp8.unrotate_matmul(o, positions, cos_sin, *wo_a).flatten(1), *wo_b)

    return project


def unfused(wo_a: Weight, wo_b: Weight, dtype: torch.dtype = torch.bfloat16) -> Projection:
    """Plain torch, on weights expanded beforehand."""
    first = block_fp8.dequantize_reference(*wo_a).to(dtype).view(-1, RANK, WIDTH)
    second = block_fp8.dequantize_reference(*wo_b).to(dtype)

    def project(o: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
        x = inverse_rope_reference(o.to(dtype), positions, cos_sin).view(len(o), -1, WIDTH)
        return torch.einsum("tgk,grk->tgr", x, first).flatten(1) @ second.T

    return project


def deep_gemm(wo_a: Weight, wo_b: Weight) -> Projection:
    """Stock vLLM's function, with wo_b as its DeepGEMM linear kernel runs it."""
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.models.deepseek_v4.nvidia.ops import o_proj
    from vllm.utils.deep_gemm import fp8_gemm_nt

    groups = len(wo_a.values) // RANK
    weight, scale = fp8_utils.deepgemm_post_process_fp8_weight_block(*wo_a, True, is_bmm=True, bmm_batch_size=groups)
    second = fp8_utils.deepgemm_post_process_fp8_weight_block(*wo_b, True)
    recipe, packs_scales = o_proj.compute_fp8_einsum_recipe()
    quantize = (
        fp8_utils.per_token_group_quant_fp8_packed_for_deepgemm
        if packs_scales
        else partial(fp8_utils.per_token_group_quant_fp8, column_major_scales=True, tma_aligned_scales=True)
    )

    def linear(z: torch.Tensor) -> torch.Tensor:
        out = z.new_empty(len(z), HIDDEN)
        fp8_gemm_nt(quantize(z, 128, use_ue8m0=True), second, out, is_deep_gemm_e8m0_used=True)
        return out

    return partial(
        o_proj.deep_gemm_fp8_o_proj,
        wo_a=SimpleNamespace(weight=weight, weight_scale_inv=scale, quant_method=None),
        wo_b=linear,
        n_groups=groups,
        heads_per_group=HEADS // GROUPS,
        nope_dim=HEAD - ROPE,
        rope_dim=ROPE,
        o_lora_rank=RANK,
        einsum_recipe=recipe,
        tma_aligned_scales=packs_scales,
    )


def auto(wo_a: Weight, wo_b: Weight, stock: Projection) -> Projection:
    """VLLM_DSV4_WO_BACKEND=auto: the adapter's choice, with both kernels on the operands that DeepGEMM has prepared."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import deepgemm_post_process_fp8_weight_block

    from forkq_kernels.adapters.vllm.dsv4_wo import prefers_triton

    if not gpu_of(wo_a.values.device).is_hopper:
        return stock
    first, second = (deepgemm_post_process_fp8_weight_block(*weight, True) for weight in (wo_a, wo_b))
    ours = triton(Weight(first[0], first[1], BLOCK), Weight(second[0], second[1], BLOCK))
    return lambda o, positions, cos_sin: (ours if prefers_triton(o) else stock)(o, positions, cos_sin)


def random_inputs(tokens: int, tp: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    o = torch.randn(tokens, HEADS, HEAD, device="cuda").bfloat16()[:, : HEADS // tp]
    angles = torch.rand(POSITIONS, ROPE // 2, device="cuda") * 6.28
    return o, torch.randint(POSITIONS, (tokens,), device="cuda"), torch.cat([angles.cos(), angles.sin()], 1)


def measure(tp: int, hardware: str) -> Measured:
    """Print one table, and return it with the read floor."""
    rank = GROUPS // tp * RANK
    nbytes = rank * (WIDTH + HIDDEN)
    weights = [
        (random_weight(rank, WIDTH, BLOCK), random_weight(HIDDEN, rank, BLOCK)) for _ in range(cold_copies(nbytes))
    ]
    sample = random_inputs(16, tp)
    exact, errors = unfused(*weights[0], torch.float64)(*sample), {}

    def prepare(name: str, make: Callable[..., Projection], *others: list[Projection]) -> list[Projection]:
        projections = [make(*pair, *other) for pair, *other in zip(weights, *others, strict=True)]
        errors[name] = relative_error(projections[0](*sample), exact)
        if not errors[name] < 0.1:
            raise ArithmeticError(f"{name} is off by {errors[name]:.3f}")
        return projections

    paths = {name: prepare(name, make) for name, make in (("Triton", triton), ("Unfused torch", unfused))}
    if peer := try_peer("DeepGEMM", partial(prepare, "DeepGEMM", deep_gemm)):
        paths["DeepGEMM"] = peer
        paths["auto"] = prepare("auto", auto, peer)
    times = {}
    for tokens in TOKENS[tp]:
        inputs = random_inputs(tokens, tp)
        calls = [[partial(f, *inputs) for f in each] for each in paths.values()]
        times[tokens] = dict(zip(paths, interleaved_us(calls, replays=REPLAYS), strict=True))
    floor = read_floor_us(nbytes)
    rows: list[list[object]] = [[tokens, *row.values()] for tokens, row in times.items()]
    rows.append(["Error", *(f"{errors[name]:.2%}" for name in paths)])
    title = f"TP {tp} without the all-reduce, µs; the read floor is {floor:.1f} ({hardware})"
    print_table(title, ["Tokens", *paths], rows)
    return times, floor


def check_targets(tables: dict[int, Measured]) -> list[bool]:
    times, floor = tables[1]
    slowest = max(row["Triton"] for tokens, row in times.items() if tokens <= 16)
    met = [check_target("TP 1, the worst of 1 to 16 tokens over the read floor", slowest / floor, at_most=1.6)]
    for tp, (times, _) in tables.items():
        lead = kept = math.nan  # missed, if DeepGEMM did not run
        if "auto" in times[1]:
            lead = min(row["DeepGEMM"] / row["auto"] for row in times.values())
            kept = min(row["Triton"] / row["auto"] for tokens, row in times.items() if tokens <= 16)
        met.append(check_target(f"TP {tp}, auto's speed over DeepGEMM at its worst size", lead, at_least=0.97))
        met.append(check_target(f"TP {tp}, auto's speed over Triton, 1 to 16 tokens", kept, at_least=0.97))
    return met


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    hardware = require_gpu()
    tables = {tp: measure(tp, hardware) for tp in TOKENS}
    print()
    sys.exit(not all(check_targets(tables)))


if __name__ == "__main__":
    main()
