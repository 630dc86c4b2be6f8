"""A model of Llama-3.1-8B's shape in the installed, patched vLLM: EXL3 beside bf16 and GPTQ INT4.

The weights are random. The largest engine needs 19 GiB of an otherwise idle GPU. All five at once need 68 GiB, and
16 GB in the temporary folder while they start.
"""

import argparse
import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from safetensors.torch import save_file
from torch import Tensor

from .engines import START_SECONDS, UTILIZATION, Engine, require_vllm, take_turns
from .exl3_weights import random_layer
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
WEIGHTS_GIB, CACHE_GIB = {BF16: 15, EXL3: 6, GPTQ: 6}, 1
BATCHES, PROMPTS = (1, 16, 64), (256, 4096)
STEPS, EAGER_STEPS = 96, 16  # the cache holds 8192 tokens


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


def write_model(folder: Path, kind: str, config: dict[str, Any], device: str) -> None:
    """bf16 needs no tensors. With dummy weights, vLLM would leave a GPTQ model unquantized without saying so.

    All layers have the same values. A file cannot list a tensor twice, so each layer has its own.
    """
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
        return {"weight": torch.randn(vocabulary, hidden, dtype=torch.bfloat16, device=device)}

    def norm() -> dict[str, Tensor]:
        return {"weight": torch.ones(hidden, dtype=torch.bfloat16)}

    def flat(modules: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
        return {f"{module}.{name}": tensor.cpu() for module, own in modules.items() for name, tensor in own.items()}

    head = random_layer(hidden, vocabulary, 6, "mul1", device) if kind == EXL3 else table()
    save_file(flat({"model.embed_tokens": table(), "model.norm": norm(), "lm_head": head}), folder / "ends.safetensors")
    modules = {f"{name}_layernorm": norm() for name in ("input", "post_attention")}
    for name, shape in shapes.items():
        modules[name] = random_layer(*shape, 4, "mul1", device) if kind == EXL3 else gptq_layer(*shape)
    layer = flat(modules)
    for index in range(config["num_hidden_layers"]):
        tensors = {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
        save_file(tensors, folder / f"layer{index}.safetensors")


def start(folder: Path, kind: str, eager: bool) -> Any:
    from vllm import LLM

    llm = LLM(
        str(folder),
        load_format="dummy" if kind == BF16 else "auto",
        skip_tokenizer_init=True,
        max_model_len=max(PROMPTS) + STEPS,
        max_num_batched_tokens=max(PROMPTS) + STEPS,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
        kv_cache_memory_bytes=CACHE_GIB * 2**30,
        gpu_memory_utilization=UTILIZATION,
        enforce_eager=eager,
        compilation_config={} if eager else {"cudagraph_capture_sizes": [*BATCHES, PROMPTS[0]]},
    )
    (method,) = llm.apply_model(lambda model: type(model.model.layers[0].mlp.down_proj.quant_method).__name__)
    if ("Unquantized" in method) != (kind == BF16):
        raise RuntimeError(f"vLLM runs the {kind} model with {method}")
    return llm


def time_engine(llm: Any, steps: int) -> list[float]:
    """Tokens a second at each of BATCHES, and then milliseconds for each of PROMPTS."""
    from vllm import SamplingParams

    def seconds(batch: int, length: int, steps: int) -> float:
        prompts = [{"prompt_token_ids": torch.randint(10, 1000, (length,)).tolist()} for _ in range(batch)]
        params = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False)
        begin = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - begin

    decode = [batch * steps / seconds(batch, 2, steps) for batch in BATCHES]
    return decode + [1000 * seconds(1, length, 1) for length in PROMPTS]


def serve(folder: str, kind: str, eager: bool) -> None:
    """An engine's process. It takes a turn for each line of its input."""
    write_model(model := Path(folder, "model"), kind, LLAMA, "cuda" if torch.cuda.is_available() else "cpu")
    llm = start(model, kind, eager)
    for file in model.glob("*.safetensors"):  # or the system writes them to disk during the turns
        file.unlink()
    modules: list[str] = []
    triton.knobs.runtime.jit_cache_hook = lambda fn, **_: modules.append(fn.module)
    time_engine(llm, 4)
    print("Ready for turns")
    for turn in itertools.count():
        input()
        figures = time_engine(llm, EAGER_STEPS if eager else STEPS)
        print(f"Turn {turn}: {json.dumps([*figures, sum('forkq_kernels' in module for module in modules)])}")


class Model(Engine):
    def __init__(self, kind: str, eager: bool) -> None:
        in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # Triton's hook sees only its own process
        super().__init__(kind + ", eager" * eager, WEIGHTS_GIB[kind] + CACHE_GIB, in_process)
        self.kind, self.eager = kind, eager

    def arguments(self) -> list[str]:
        return ["-c", f"from bench.exl3_engine import serve; serve{str(self.folder), self.kind, self.eager}"]

    def warm_up(self) -> None:
        self.expect("Ready for turns")

    def turn(self) -> list[float]:
        assert self.process.stdin
        self.process.stdin.write(b"\n")
        return list(json.loads(self.expect(rf"Turn {len(self.turns)}: (\[.*\])")[1]))

    def speed(self) -> Speed:
        """The best of its turns."""
        *columns, compilations = zip(*self.turns, strict=True)
        decode = dict(zip(BATCHES, map(max, columns[: len(BATCHES)]), strict=True))
        prefill = dict(zip(PROMPTS, map(min, columns[len(BATCHES) :]), strict=True))
        return Speed(decode, prefill, max(compilations))


def report(speeds: dict[tuple[str, bool], Speed]) -> list[bool]:
    """``speeds`` are by kind of model, and by whether it ran without compilation and CUDA graphs."""
    header = ["Model", *(f"Tokens/s, batch {batch}" for batch in BATCHES), *(f"Prefill of {n}, ms" for n in PROMPTS)]
    table = [
        [kind + ", eager" * eager, *speed.decode.values(), *speed.prefill.values()]
        for (kind, eager), speed in speeds.items()
    ]
    print_table("Llama-3.1-8B's shape in vLLM", header, table)
    missing = Speed(dict.fromkeys(BATCHES, math.nan), {}, 0)
    ours, plain, gptq = (speeds.get((kind, False), missing).decode for kind in (EXL3, BF16, GPTQ))
    print()
    return [
        check_target("batch 1, speed over bf16", ours[1] / plain[1], at_least=1.8, guard=1.65),
        check_target("batch 16, speed over bf16", ours[16] / plain[16], at_least=1.5, guard=1.3),
        check_target("batch 64, speed over bf16", ours[64] / plain[64], at_least=1.1),
        check_target("batch 1, speed over GPTQ INT4", ours[1] / gptq[1], at_least=1),
        check_target("kernels compiled for a request", sum(s.compilations for s in speeds.values()), at_most=0),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-seconds", type=float, default=START_SECONDS, help="go on without slower engines")
    options = parser.parse_args()
    print(require_gpu())
    require_vllm()
    models = [Model(EXL3, False), Model(GPTQ, False), Model(BF16, False), Model(EXL3, True), Model(BF16, True)]
    ran = take_turns(models, options.start_seconds)
    met = report({(model.kind, model.eager): model.speed() for model in models if model.turns})
    sys.exit(not (ran and all(met)))


if __name__ == "__main__":
    main()
