"""Engines under VLLM_INT8_LM_HEAD. The tests set the switch, and judge what these return."""

import ast
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from .vllm_support import generate, record_logits, recorded_logits, start

PROMPT = list(range(5, 85))  # more rows than one tile, and than exact mode serves itself


def describe_head(model):
    head = model.lm_head if hasattr(model, "lm_head") else model.model.embed_tokens
    head = getattr(head, "base_layer", head)
    int8 = getattr(head.quant_method, "head", None)
    return {
        "weight_bytes": head.weight.untyped_storage().nbytes(),
        "int8": int8 and int8.values.data_ptr(),
        "largest_gain": int8 and float(int8.equalizer.gain.max()),
    }


def decode(model, prompt=PROMPT, tokens=4, **arguments):
    llm = start(model, skip_tokenizer_init=not isinstance(prompt, str), **arguments)
    result = generate(llm, prompt, tokens) | {"heads": llm.apply_model(describe_head)}
    if torch.cuda.is_available():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            generate(llm, prompt, 2)
        result["kernels"] = {event.key for event in profile.key_averages()}
    return result


def logits_of(llm, x):
    def compute(model):
        with torch.inference_mode():
            return model.compute_logits(x.to(next(model.parameters()).device)).cpu()

    return llm.apply_model(compute)[0]


def update(model, updates, x, **arguments):
    """The logits of ``x`` at the start, and after each way of loading one of the checkpoints in ``updates``."""
    llm = start(model, skip_tokenizer_init=True, **arguments)

    def bare(path):
        llm.apply_model(lambda model: model.load_weights(load_file(f"{path}/model.safetensors").items()))

    def layerwise(path):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

    def kernel_format(path):
        tensors = load_file(f"{path}/model.safetensors")
        name = "lm_head.weight" if "lm_head.weight" in tensors else "model.embed_tokens.weight"
        padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, -len(tensors[name]) % 64))
        llm.collective_rpc(
            "reload_weights", kwargs={"weights_iterator": [(name, padded)], "is_checkpoint_format": False}
        )

    def after_sleep(path):
        llm.sleep(level=2)
        llm.wake_up()
        layerwise(path)

    def offloaded(path):
        llm.sleep(level=1)
        llm.wake_up()

    ways = {way.__name__: way for way in (bare, layerwise, kernel_format, after_sleep, offloaded)}
    steps = [(logits_of(llm, x), llm.apply_model(describe_head)[0])]
    for way, path in updates:
        ways[way](path)
        steps.append((logits_of(llm, x), llm.apply_model(describe_head)[0]))
    try:
        unsaved = llm.apply_model(lambda model: model.state_dict() and None)[0]
    except RuntimeError as error:
        unsaved = str(error)
    return {"steps": steps, "unsaved": unsaved, **generate(llm, PROMPT, 1)}


def describe_drafter(worker):
    runner = worker.model_runner
    return describe_head((getattr(runner, "speculator", None) or runner.drafter).model)


def speculate(model, drafter):
    config = {"method": "eagle3", "model": drafter, "num_speculative_tokens": 2}
    llm = start(model, skip_tokenizer_init=True, speculative_config=config)
    heads = llm.apply_model(describe_head) + llm.collective_rpc(describe_drafter)
    return generate(llm, PROMPT) | {"heads": heads}


def adapt(model, adapter):
    """The logits for the first new token, without and with an adapter on the head."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    llm = start(model, skip_tokenizer_init=True, enable_lora=True, max_lora_rank=8, lora_target_modules=["lm_head"])
    logits = []
    for request in (None, LoRARequest("head", 1, adapter)):
        llm.apply_model(record_logits)
        llm.generate({"prompt_token_ids": PROMPT[:40]}, SamplingParams(max_tokens=1), lora_request=request)
        logits.append(llm.apply_model(recorded_logits)[0][0][0])
    return {"logits": logits, "heads": llm.apply_model(describe_head)}


def weight_readers():
    """The model modules whose source reads more of a head's weight than its dtype or device, and those listed."""
    import vllm
    from vllm.v1.worker.int8_lm_head import READS_WEIGHT

    root, readers = Path(vllm.__file__).parent, set()
    for path in (*root.glob("models/**/*.py"), *root.glob("model_executor/models/**/*.py")):
        source = path.read_text()
        if re.search(r'head\.weight|head, "weight"', source):
            for function in ast.walk(ast.parse(source)):
                if isinstance(function, ast.FunctionDef) and not re.match("__init__|load_weights", function.name):
                    code = "\n".join(ast.unparse(line) for line in function.body[bool(ast.get_docstring(function)) :])
                    if re.search(r"(lm_|\b)head(\.weight\b(?!\.dtype|\.device|'| = )|, 'weight')", code):
                        readers.add(".".join(path.relative_to(root.parent).with_suffix("").parts) + ".")
    return readers, READS_WEIGHT


def as_model_from(module, model):
    """Start ``model`` as if its class came from ``module``."""
    from vllm.model_executor.model_loader import base_loader

    build = base_loader.initialize_model

    def relabelled(**arguments):
        built = build(**arguments)
        members = {"__module__": module, "compute_logits": type(built).compute_logits}
        built.__class__ = type("Relabelled", (type(built),), members)
        return built

    base_loader.initialize_model = relabelled
    return decode(model)
