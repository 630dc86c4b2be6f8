"""The INT8 lm-head beside cuBLAS bf16, the read floor and, where vLLM is installed, its Marlin and Machete kernels."""

import inspect
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from bench.timing import check_target, print_table, read_floor_us, replay_us, require_gpu
from forkq_kernels.int8_head import EXACT_MAX_TOKENS, Int8Head, exact_linear, linear, quantize
from forkq_kernels.int8_head.exact import multiply_exact

Product = Callable[[torch.Tensor], torch.Tensor]

SHAPES = ((248320, 3072), (151936, 4096))  # Qwen3.5-122B, Qwen3-8B
TOKENS = (1, 8, 13, 16, 24, 32, 48, 64, 128, 129, 161, 256, 320, 512, 2048, 8192)
PEER_MAX_TOKENS = 256
# Candidates for each token. On SmolLM2-135M the median is 7, the mean 11, and the worst a few hundred.
CANDIDATES = (459, 1, 1, 1, 1, 1, 2, 2, 3, 4, 6, 8, 12, 18, 30, 70)


def packed(head: Int8Head) -> torch.Tensor:
    """The weights as vLLM's uint8b128: four to an int32, [hidden / 4, vocabulary], column-major."""
    return (head.values.view(torch.uint8) ^ 128).view(torch.int32).T


def marlin(head: Int8Head) -> Product:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    rows, hidden = head.values.shape
    none = torch.empty(0, dtype=torch.int32, device="cuda")

    def bind(function: Callable[..., torch.Tensor], **arguments: object) -> Callable[..., torch.Tensor]:
        """Later releases dropped the arguments for reordered activations."""
        known = inspect.signature(function).parameters
        return partial(function, **{name: value for name, value in arguments.items() if name in known})

    return bind(
        marlin_utils.apply_gptq_marlin_linear,
        weight=bind(ops.gptq_marlin_repack, perm=none, size_k=hidden, size_n=rows, num_bits=8)(
            packed(head).contiguous()
        ),
        weight_scale=marlin_utils.marlin_permute_scales(head.scales[None].bfloat16(), hidden, rows, -1),
        weight_zp=none,
        g_idx=none,
        g_idx_sort_indices=none,
        workspace=marlin_utils.marlin_make_workspace_new(none.device),
        wtype=scalar_types.uint8b128,
        output_size_per_partition=rows,
        input_size_per_partition=hidden,
        is_k_full=True,
    )


def machete(head: Int8Head) -> Product:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    weight = ops.machete_prepack_B(packed(head), torch.bfloat16, scalar_types.uint8b128, torch.bfloat16)
    scales = head.scales[None].bfloat16()
    return partial(ops.machete_mm, b_q=weight, b_type=scalar_types.uint8b128, b_group_scales=scales, b_group_size=-1)


def load_peers(head: Int8Head, weight: torch.Tensor) -> dict[str, Product]:
    peers = {}
    for name, load in (("Marlin", marlin), ("Machete", machete)):
        try:
            peer = load(head)
            peer(weight[:1])
        except Exception as error:  # no vLLM, another GPU, or a build that this driver cannot load
            print(f"{name} does not load here: {type(error).__name__}: {str(error).splitlines()[0]}")
        else:
            peers[name] = peer
    return peers


def timed(product: Product, x: torch.Tensor) -> float:
    """A head is many times the size of L2, so one copy is always cold."""
    return replay_us([partial(product, x)], replays=7 if len(x) <= 512 else 3)


def plain_mode(weight: torch.Tensor) -> list[bool]:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    head = quantize(weight)
    scratch = (torch.cuda.max_memory_allocated() - before - head.values.nbytes) / 2**20

    peers: dict[str, Product] = {"cuBLAS bf16": partial(F.linear, weight=weight), **load_peers(head, weight)}
    products: dict[str, Product] = {"INT8": partial(linear, head=head), **peers}
    floor = read_floor_us(head.values.nbytes)
    times: dict[int, dict[str, float]] = {}
    for tokens in TOKENS:
        x = torch.randn(tokens, head.hidden, dtype=weight.dtype, device="cuda")
        expected = F.linear(x[-16:], weight).float()
        times[tokens] = {}
        for name, product in list(products.items())[: None if tokens <= PEER_MAX_TOKENS else 2]:
            if not (product(x)[-16:] - expected).norm() < 0.02 * expected.norm():
                sys.exit(f"{name} is wrong at {tokens} rows")
            times[tokens][name] = timed(product, x)
        torch.cuda.empty_cache()

    print_table(
        f"{len(weight)} × {head.hidden}, µs a call; reading the int8 bytes takes {floor:.1f}",
        ["Rows", *products],
        ([tokens, *map(row.get, products)] for tokens, row in times.items()),
    )

    def worst(ratio: Callable[[dict[str, float]], float], low: int, high: int) -> float:
        return min(ratio(row) / row["INT8"] for tokens, row in times.items() if low <= tokens <= high)

    return [
        check_target("% of the floor, to 16 rows", worst(lambda row: 100 * floor, 1, 16), at_least=93),
        check_target("× the best peer, to 64 rows", worst(lambda row: min(row[n] for n in peers), 1, 64), at_least=1),
        check_target("× cuBLAS, 128 rows", worst(lambda row: row["cuBLAS bf16"], 128, 128), at_least=1),
        check_target("× cuBLAS, to 8192 rows", worst(lambda row: row["cuBLAS bf16"], 128, 8192), at_least=0.8),
        check_target("MiB to quantize, beyond the two copies", scratch, at_most=256),
    ]


def plant_candidates(weight: torch.Tensor) -> torch.Tensor:
    """Return orthogonal hidden states, and edit ``weight`` so that as many outputs as in CANDIDATES tie for each."""
    hidden = weight.shape[1]
    directions = torch.linalg.qr(torch.randn(hidden, EXACT_MAX_TOKENS)).Q.T.cuda()
    counts = list(CANDIDATES) * (EXACT_MAX_TOKENS // len(CANDIDATES))
    for direction, outputs in zip(directions, torch.randperm(len(weight))[: sum(counts)].split(counts), strict=True):
        chosen = weight[outputs].float()
        weight[outputs] = (chosen + (8 * chosen.std() - chosen @ direction)[:, None] * direction).to(weight.dtype)
    states: torch.Tensor = (directions * hidden**0.5).to(weight.dtype).contiguous()
    return states


def exact_mode(weight: torch.Tensor) -> list[bool]:
    states = plant_candidates(weight)
    alike = (weight[0] + weight / 1024).contiguous()  # every row within the error bound of every other
    table, speedups = [], []
    for case, matrix in (("SmolLM2-like", weight), ("every row", alike)):
        head = quantize(matrix)
        for tokens in (1, 4, 16, 32, 64):
            x = states[:tokens]
            expected = F.linear(x, matrix)
            out = torch.empty_like(expected)
            count = int(multiply_exact(x, head, matrix, None, out, len(matrix)))
            # One step of bf16 is allowed, since cuBLAS sums in another order.
            torch.testing.assert_close(
                expected.gather(1, out.argmax(1, keepdim=True))[:, 0], expected.amax(1), rtol=2**-7, atol=0
            )
            ours = timed(partial(exact_linear, head=head, weight=matrix), x)
            cublas = timed(partial(F.linear, weight=matrix), x)
            table.append([case, tokens, count, ours, cublas, cublas / ours])
            if matrix is weight and tokens <= 16:
                speedups.append(cublas / ours)
    header = ["Candidates", "Rows", "Recomputed", "Exact", "cuBLAS bf16", "Speed-up"]
    print_table(f"Exact mode, {len(weight)} × {weight.shape[1]}, µs a call", header, table)
    return [check_target("× cuBLAS in exact mode, to 16 rows", min(speedups), at_least=1.7)]


def random_head(shape: tuple[int, int]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)


def main() -> None:
    print(require_gpu())
    torch.manual_seed(0)
    met = exact_mode(random_head(SHAPES[0]))
    for shape in SHAPES:
        met += plain_mode(random_head(shape))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
