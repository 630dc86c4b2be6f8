"""Packs from exllamav3's converter, served by the whole engine."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm import ModelRegistry, SamplingParams
from vllm.platforms import current_platform

from . import cases as forking
from .vllm_support import inspect_in_process, start


def each(cases, architectures=()):
    """``cases.each``, after importing the model classes that several cases need. For a CPU."""
    inspect_in_process()
    for architecture in architectures:
        ModelRegistry._try_load_model_cls(architecture)
    return forking.each(cases)


def serve(folder, **arguments):
    inspect_in_process()
    return start(folder, **{"kv_cache_memory_bytes": 64 * 2**20, "enable_prefix_caching": False} | arguments)


def logprobs(llm, prompt, **options):
    """Of each token of the prompt after the first, and of four greedy tokens that follow it."""
    params = SamplingParams(max_tokens=4, temperature=0, prompt_logprobs=0, logprobs=0, ignore_eos=True)
    (result,) = llm.generate([prompt], params, use_tqdm=False, **options)
    return scored(result)


def scored(result):
    output, tokens = result.outputs[0], result.prompt_token_ids
    steps = [*result.prompt_logprobs[1:], *output.logprobs]
    tokens = [*tokens, *output.token_ids]
    return {"tokens": tokens, "logprobs": torch.tensor([s[t].logprob for s, t in zip(steps, tokens[1:], strict=True)])}


def prompt_of(folder):
    return {"prompt_token_ids": json.loads(Path(folder, "expected.json").read_text())["token_ids"]}


def score(folder, picture=False, prompt_from=None, **arguments):
    """``again`` scores the generated tokens as part of a prompt, so it checks decoding against prefill."""
    llm = serve(folder, **arguments)
    result = logprobs(llm, prompt_of(prompt_from or folder))
    result["again"] = logprobs(llm, {"prompt_token_ids": result["tokens"]})["logprobs"][: len(result["logprobs"])]
    return result | ({"picture": describe_picture(llm, folder)} if picture else {})


def describe_picture(llm, folder):
    """The answers about two pictures, and transformers' log-probabilities for each answer given each picture."""
    from PIL import Image
    from transformers import AutoImageProcessor
    from vllm.model_executor.models import qwen3_vl

    if current_platform.is_cpu():  # Triton's interpreter cannot do arithmetic in bf16
        qwen3_vl.HAS_TRITON = False
    seeded = torch.Generator().manual_seed(0)
    noise = (torch.rand(2, 4, 4, 3, generator=seeded) * 255).byte().numpy()
    pictures = [Image.fromarray(pixels).resize((64, 64), Image.NEAREST) for pixels in noise]
    text = "<|vision_start|><|image_pad|><|vision_end|>def describe(self, picture): return"
    model, processor, answers = decoded_qwen(folder), AutoImageProcessor.from_pretrained(folder), []
    for picture in pictures:
        params = SamplingParams(max_tokens=4, temperature=0, logprobs=20, ignore_eos=True)
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"image": picture}}, params, use_tqdm=False)
        steps = result.outputs[0].logprobs
        tokens = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids[:-1]]])
        actual = torch.tensor([entry.logprob for step in steps for entry in step.values()])
        expected = []
        for shown in pictures:
            kinds = (tokens == model.config.image_token_id).int()
            with torch.no_grad():
                logits = model(tokens, mm_token_type_ids=kinds, **processor(shown, return_tensors="pt")).logits
            rows = logits[0, -len(steps) :].log_softmax(1)
            expected.append(torch.cat([row[list(step)] for row, step in zip(rows, steps, strict=True)]))
        answers.append([float((actual - values).abs().mean()) for values in expected])
    return answers


def decoded_qwen(folder):
    """The Qwen3.5 pack in transformers, on the CPU, with each trellis decoded."""
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration
    from vllm.forkq_kernels.exl3 import reconstruct

    tensors = load_file(Path(folder, "model.safetensors"))
    for name in [name.removesuffix("trellis") for name in tensors if name.endswith(".trellis")]:
        tensors[f"{name}weight"] = reconstruct(*(tensors[name + s] for s in ("trellis", "suh", "svh")), "mul1")
    for name in [name for name in tensors if ".attn.qkv." in name]:
        tensors[name] = torch.cat([tensors[name.replace("qkv", f"{part}_proj")] for part in "qkv"])
    config = Qwen3_5Config.from_pretrained(folder)
    del config.quantization_config
    model = Qwen3_5ForConditionalGeneration(config).float().eval()
    model.load_state_dict({name: tensors[name][tuple(map(slice, t.shape))] for name, t in model.state_dict().items()})
    return model


def erase(model):
    """What level-2 sleep does to the parameters."""
    for parameter in model.parameters():
        parameter.data.fill_(1)


def reload(folder, other):
    """Log-probabilities at the start, with ``other``'s weights, and with the first ones again after losing them all."""
    on_gpu = not current_platform.is_cpu()
    llm = serve(folder, enable_sleep_mode=on_gpu, skip_tokenizer_init=True)
    prompt = {"prompt_token_ids": list(range(7, 47))}
    steps = [logprobs(llm, prompt)["logprobs"]]
    for path in (other, folder):
        if path == folder and on_gpu:
            llm.sleep(level=2)
            llm.wake_up()
        if path == folder:
            llm.apply_model(erase)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})
        steps.append(logprobs(llm, prompt)["logprobs"])
    return steps


def adapt(folder, adapter):
    """The log-probabilities of every token after the prompt, without and with an adapter on the head."""
    from vllm.lora.request import LoRARequest

    # On a GPU, vLLM's warm-up fails unless some other layer takes adapters too.
    modules = ["lm_head"] if current_platform.is_cpu() else ["lm_head", "o_proj"]
    llm = serve(folder, enable_lora=True, max_lora_rank=8, lora_target_modules=modules, max_logprobs=-1)
    params, rows = SamplingParams(max_tokens=1, temperature=0, logprobs=-1), []
    for request in (None, LoRARequest("head", 1, str(adapter))):
        (result,) = llm.generate(prompt_of(folder), params, lora_request=request, use_tqdm=False)
        (step,) = result.outputs[0].logprobs
        rows.append(torch.tensor([step[token].logprob for token in range(len(step))]))
    return rows


def over_http(folder, port, requests, flags):
    """Start ``vllm serve`` on loopback, and send it prefixes of the pack's prompt all at once."""
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    server = subprocess.Popen([*map(str, command), *flags], env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    tokens = prompt_of(folder)["prompt_token_ids"]

    def ask(path, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, {"Content-Type": "application/json"})
        with opener.open(request, timeout=300) as response:
            return response.read()

    def complete(number):
        prompt = tokens[: len(tokens) - number % 16]
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "prompt_logprobs": 0}
        answer = json.loads(ask("/v1/completions", json.dumps(body).encode()))
        steps = zip(answer["choices"][0]["prompt_logprobs"][1:], prompt[1:], strict=True)
        return answer["usage"]["completion_tokens"], [step[str(token)]["logprob"] for step, token in steps]

    while True:  # the harness limits the time, and ends the server with this process
        assert server.poll() is None, "the server has exited"
        try:
            ask("/health")
            break
        except OSError:
            time.sleep(1)
    with ThreadPoolExecutor(requests) as pool:
        return list(pool.map(complete, range(requests)))
