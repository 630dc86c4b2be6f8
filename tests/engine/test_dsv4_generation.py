"""The whole of DeepSeek-V4 on a GPU, under dsv4-exl3.patch and dsv4-wo-projection.patch, against transformers.

All checkpoints are the converter's tiny model. Transformers gets each one's weights, decoded, and computes in fp32.
So a distance is the engine's own error: its FP8 cache, its activations, and near ties between experts that they tip.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine import dsv4
from tests.engine.dsv4_checkpoints import DEEP_GEMM, as_fp8
from tests.engine.exl3_packs import CONVERTED, converted

PACK = CONVERTED / "deepseek-v4"
EXPECTED = json.loads((PACK / "expected.json").read_text())
# What stock vLLM serves to show how close the FP8 cache lets any checkpoint come. In 0.28.0, wo_a must be FP8.
BASELINE = {"vllm/0.35.0": "bf16", "vllm/0.28.0": "fp8"}
# The FP8 runs go around the three faults of stock 0.28.0 that dsv4-exl3.patch mends for packs: no YaRN, graphs of more
# than 16 tokens, and breakable graphs from the first import. They test the explanation; the pack tests the patch.
NO_YARN = {"rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 2048}}
FP8_CONFIG = {"vllm/0.35.0": {}, "vllm/0.28.0": NO_YARN}
FP8_GRAPH_SIZE = {"vllm/0.35.0": 16, "vllm/0.28.0": 32}
FP8_ENV = {"vllm/0.35.0": {}, "vllm/0.28.0": {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}}
PHASES = ["prefill", "decode", "short prompt"]
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 12, len(EXPECTED["token_ids"]), 160  # both phases pass a multiple of 128

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def checkpoints(series, tmp_path_factory):
    """Each checkpoint, the same weights in bf16, the size of its CUDA graphs, and its environment."""
    root, pack = tmp_path_factory.mktemp("dsv4-generation"), converted("deepseek-v4")
    decoded = pack.save(root / "exl3") / "twin"
    fp8 = as_fp8(pack, **FP8_CONFIG[series]).save(root / "fp8", **dsv4.CONFIG["quantization_config"])
    return {
        "exl3": (PACK, decoded, 16, {}),
        "bf16": (decoded, decoded, 16, {}),
        "fp8": (fp8, fp8 / "twin", FP8_GRAPH_SIZE[series], FP8_ENV[series]),
    }


def batches():
    """The pack's own prompt among random ones, and then a prompt so short that a CUDA graph prefills it."""
    others = torch.randint(7, 384, (PROMPTS - 1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    return [[EXPECTED["token_ids"], *others.tolist()], [EXPECTED["token_ids"][:14]]]


def measure(engine, folder, decoded, graph_size, env, switches):
    options = {"folder": folder, "batches": batches(), "new_tokens": NEW_TOKENS, "graph_size": graph_size}
    outcome = engine.run("dsv4_generation:generate", device="cuda", env=DEEP_GEMM | env | switches, **options)
    tokens, logprobs = outcome.value["tokens"], outcome.value["logprobs"]
    reference = engine.run("dsv4_reference:logprobs", shim=False, folder=decoded, batches=tokens).value
    batch, alone = ((found - exact).abs() for found, exact in zip(logprobs, reference, strict=True))
    assert batch.shape == (PROMPTS, PROMPT_TOKENS - 1 + NEW_TOKENS)
    assert outcome.value["replays"] >= 2 * (NEW_TOKENS - 1)
    return {
        "prefill": batch[:, : PROMPT_TOKENS - 1].mean().item(),
        "decode": batch[:, PROMPT_TOKENS - 1 :].mean().item(),
        "short prompt": alone[0, :13].mean().item(),
        "logprobs": logprobs[0][0, : PROMPT_TOKENS - 1],
        "log": outcome.log,
    }


@pytest.fixture(scope="module", params=BASELINE)
def series(request):
    return request.param


@pytest.fixture(scope="module")
def measured(series, engines, checkpoints):
    """The engines start side by side, since each compiles kernels for minutes."""
    patched, stock = engines(series), engines(series, stock=True)
    runs = {
        "exl3": (patched, *checkpoints["exl3"], {}),
        "triton fp8": (patched, *checkpoints["fp8"], {"VLLM_DSV4_WO_BACKEND": "triton"}),
        "auto fp8": (patched, *checkpoints["fp8"], {"VLLM_DSV4_WO_BACKEND": "auto"}),
        **{f"stock {form}": (stock, *checkpoints[form], {}) for form in {"fp8", BASELINE[series]}},
    }
    with ThreadPoolExecutor(len(runs)) as pool:
        futures = {label: pool.submit(measure, *arguments) for label, arguments in runs.items()}

    def result(label):
        found = futures[label].result()
        distances = ", ".join(f"{phase} {found[phase]:.4f}" for phase in PHASES)
        print(f"{label} on {series}, from transformers: {distances}")
        return found

    return result


def test_the_pack_gives_exllamav3s_logprobs(measured):
    found = measured("exl3")
    distance = (found["logprobs"] - torch.tensor(EXPECTED["logprobs"])).abs().mean()
    print(f"{distance:.4f} from exllamav3")
    assert distance < 0.08
    assert "have not been checked" not in found["log"]


@pytest.mark.parametrize("phase", PHASES)
def test_the_pack_is_as_close_to_transformers_as_stock_can_be(measured, series, phase):
    """Other near ties fall the other way in each engine, hence the margin. One short prompt is too few to compare."""
    found, stock = measured("exl3")[phase], measured(f"stock {BASELINE[series]}")[phase]
    assert found < (0.2 if phase == "short prompt" else min(1.1 * stock, 0.08))


@pytest.mark.parametrize("phase", PHASES)
def test_the_triton_back_end_is_at_least_as_close_to_transformers_as_stock(measured, phase):
    found, stock = measured("triton fp8"), measured("stock fp8")
    assert "Using the triton back end" in found["log"]
    assert found[phase] <= stock[phase] or phase == "short prompt"
    assert max(found[phase], stock[phase]) < 0.3


@pytest.mark.parametrize("phase", PHASES[:2])
def test_auto_is_as_close_to_transformers_as_stock(measured, phase):
    found = measured("auto fp8")
    assert "Using the auto back end" in found["log"]
    assert found[phase] <= 1.1 * measured("stock fp8")[phase]
