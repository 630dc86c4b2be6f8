"""A model of Llama-3.1-8B's shape in the installed, patched vLLM: EXL3 beside bf16 and GPTQ INT4.

The weights are random. It writes 11 GB of checkpoints to the temporary folder, and needs 30 GB of an idle GPU.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from safetensors.torch import save_file
from torch import Tensor

from .exl3_weights import random_layer
from .int8_head_engine import ENVIRONMENT
from .timing import check_target, print_table, require_gpu

LLAMA: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
BF16, EXL3, GPTQ = "bf16", "EXL3, 4 bits", "GPTQ INT4"
GROUP = 128
QUANTIZATION: dict[str, dict[str, object]] = {
    EXL3: {"quant_method": "exl3", "bits": 4.0, "head_bits": 6},
    GPTQ: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True},
}
BATCHES, PROMPTS, STEPS = (1, 16, 64), (256, 4096), 128
BUDGET_GIB, CACHE_GIB = 28, 4


class Speed(NamedTuple):
    decode: dict[int, float]  # tokens a second, by batch
    prefill: dict[int, float]  # milliseconds, by length
    compilations: int  # of our kernels, once the engine had started


def gptq_layer(inputs: int, outputs: int) -> dict[str, Tensor]:
    return {
        "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": ((torch.rand(inputs // GROUP, outputs) + 0.5) / (8 * inputs**0.5)).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def write_model(folder: Path, kind: str, config: dict[str, Any]) -> None:
    """bf16 needs no tensors. With dummy weights, vLLM would leave a GPTQ model unquantized without saying so."""
    folder.mkdir()
    quantization = {"quantization_config": QUANTIZATION[kind]} if kind in QUANTIZATION else {}
    (folder / "config.json").write_text(json.dumps(config | quantization))
    if not quantization:
        return
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{name}_proj": (hidden, keys if name in "kv" else hidden) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (hidden, inner), "mlp.up_proj": (hidden, inner), "mlp.down_proj": (inner, hidden)}

    def table() -> dict[str, Tensor]:
        return {"weight": torch.randn(vocabulary, hidden, dtype=torch.bfloat16)}

    def norm() -> dict[str, Tensor]:
        return {"weight": torch.ones(hidden, dtype=torch.bfloat16)}

    head = random_layer(hidden, vocabulary, 6, "mul1") if kind == EXL3 else table()
    modules = {"model.embed_tokens": table(), "model.norm": norm(), "lm_head": head}
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        modules |= {f"{layer}.{name}_layernorm": norm() for name in ("input", "post_attention")}
        for name, shape in shapes.items():
            modules[f"{layer}.{name}"] = random_layer(*shape, 4, "mul1") if kind == EXL3 else gptq_layer(*shape)
    tensors = {f"{module}.{name}": tensor for module, own in modules.items() for name, tensor in own.items()}
    save_file(tensors, folder / "model.safetensors")


def start(folder: Path, kind: str, **options: object) -> Any:
    from vllm import LLM

    llm = LLM(
        str(folder),
        load_format="dummy" if kind == BF16 else "auto",
        skip_tokenizer_init=True,
        max_model_len=max(PROMPTS) + STEPS,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
        **options,
    )
    (method,) = llm.apply_model(lambda model: type(model.model.layers[0].mlp.down_proj.quant_method).__name__)
    if ("Unquantized" in method) != (kind == BF16):
        raise RuntimeError(f"vLLM runs the {kind} model with {method}")
    return llm


def time_engine(llm: Any) -> Speed:
    """The best of three runs each."""
    from vllm import SamplingParams

    modules: list[str] = []
    triton.knobs.runtime.jit_cache_hook = lambda fn, **_: modules.append(fn.module)

    def seconds(batch: int, length: int, steps: int) -> float:
        prompts = [{"prompt_token_ids": torch.randint(10, 1000, (length,)).tolist()} for _ in range(batch)]
        params = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False)
        begin = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - begin

    decode = {batch: batch * STEPS / min(seconds(batch, 2, STEPS) for _ in range(3)) for batch in BATCHES}
    prefill = {length: 1000 * min(seconds(1, length, 1) for _ in range(3)) for length in PROMPTS}
    return Speed(decode, prefill, sum("forkq_kernels" in module for module in modules))


def measure(folder: Path, kind: str, eager: bool) -> Speed:
    llm = start(
        folder,
        kind,
        kv_cache_memory_bytes=CACHE_GIB * 2**30,
        gpu_memory_utilization=min(0.9, BUDGET_GIB * 2**30 / torch.cuda.get_device_properties(0).total_memory),
        enforce_eager=eager,
        compilation_config={} if eager else {"cudagraph_capture_sizes": [*BATCHES, PROMPTS[0]]},
    )
    return time_engine(llm)


def report(speeds: dict[tuple[str, bool], Speed]) -> list[bool]:
    """``speeds`` are by kind of model, and by whether it ran without compilation and CUDA graphs."""
    header = ["Model", *(f"Tokens/s, batch {batch}" for batch in BATCHES), *(f"Prefill of {n}, ms" for n in PROMPTS)]
    table = [
        [kind + ", eager" * eager, *speed.decode.values(), *speed.prefill.values()]
        for (kind, eager), speed in speeds.items()
    ]
    print_table("Llama-3.1-8B's shape in vLLM", header, table)
    ours, plain, gptq = (speeds[kind, False].decode for kind in (EXL3, BF16, GPTQ))
    print()
    return [
        *(
            check_target(f"batch {batch}, speed over bf16", ours[batch] / plain[batch], at_least=target)
            for batch, target in zip(BATCHES, (1.8, 1.5, 1.1), strict=True)
        ),
        check_target("batch 1, speed over GPTQ INT4", ours[1] / gptq[1], at_least=1),
        check_target("kernels compiled for a request", sum(s.compilations for s in speeds.values()), at_most=0),
    ]


def main() -> None:
    print(require_gpu())
    if not (find_spec("vllm") and find_spec("vllm.forkq_kernels")):
        sys.exit("This benchmark needs the patched vLLM. Install the wheel from `make wheels` into this Python.")
    os.environ.update(ENVIRONMENT | dict(os.environ))
    os.environ["PYTHONSAFEPATH"] = "1"  # in the repository's root, kernels/ would hide Hugging Face's package
    context = multiprocessing.get_context("spawn")  # importing vLLM can touch CUDA, which a fork does not survive
    speeds = {}
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for index, kind in enumerate((BF16, EXL3, GPTQ)):
            write_model(folder := Path(root, str(index)), kind, LLAMA)
            for eager in (False,) if kind == GPTQ else (False, True):
                speeds[kind, eager] = pool.submit(measure, folder, kind, eager).result()
    sys.exit(not all(report(speeds)))


if __name__ == "__main__":
    main()
