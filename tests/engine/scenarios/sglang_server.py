"""SGLang's own server on loopback, and a client for it."""

import contextlib
import importlib.util
import json
import os
import runpy
import secrets
import socket
import subprocess
import sys
import time
import traceback
import urllib.error
import urllib.request

import psutil
import torch

from . import cases as forking

ON_CPU = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
KEY = secrets.token_hex()  # weight updates need one
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
FLAGS = ["--host", "127.0.0.1", "--max-total-tokens", 2048, "--context-length", 256, "--skip-server-warmup"]
FLAGS += ["--max-running-requests", 8, "--disable-radix-cache", "--grammar-backend", "none", "--admin-api-key", KEY]
if ON_CPU:
    FLAGS += ["--device", "cpu", "--attention-backend", "torch_native", "--disable-overlap-schedule"]
else:  # CUDA graphs are on by default. FlashInfer would compile for minutes.
    FLAGS += ["--attention-backend", "triton", "--sampling-backend", "pytorch", "--decode-log-interval", 1]
    FLAGS += ["--cuda-graph-max-bs-decode", 8, "--cuda-graph-bs-prefill", 16, 32, 64]
    # The cache has a fixed size. A high fraction only keeps the start from failing while others take memory.
    FLAGS += ["--mem-fraction-static", 0.95]


def each(cases):
    """``cases.each`` for SGLang, or what the machine lacks. On a CPU it is imported once, and each server is a fork."""
    if ON_CPU:
        for module in ("sglang_shim", "sglang.launch_server", "sglang.srt.entrypoints.http_server"):
            importlib.import_module(module)
        for module in ("managers.tp_worker", "models.registry", "entrypoints.openai.serving_responses"):
            importlib.import_module(f"sglang.srt.{module}")
        importlib.import_module("sglang_operators").install_in_models()
    elif lack := lacking(1 + any("--tp-size" in arguments.get("flags", ()) for _, _, arguments in cases.values())):
        return lack
    return forking.forked(cases)


def lacking(ranks_needed):
    """What this machine lacks for a server on that many GPUs."""
    if not importlib.util.find_spec("sgl_kernel"):
        return "SGLang's compiled kernels, sglang-kernel; pass --engine-python with SGLang's dependencies"
    return f"{ranks_needed} GPUs" if torch.cuda.device_count() < ranks_needed else None


class Server:
    def __init__(self, port):
        self.port = port
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, **body):
        """The answer as JSON, whatever its status. Without a body, this is a GET."""
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{path}", data, HEADERS)
        try:
            with self.opener.open(request, timeout=300) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return json.loads(error.read() or "null")

    def score(self, prompt, tokens=4):
        """The prompt with its greedy continuation, and the log-probability of each token after the first."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        answer = self.ask(
            "generate", input_ids=prompt, sampling_params=sampling, return_logprob=True, logprob_start_len=0
        )
        assert "meta_info" in answer, answer
        self.ask("server_info")  # the scheduler drops the finished batch on its next turn, and an update needs it idle
        steps = answer["meta_info"]["input_token_logprobs"] + answer["meta_info"]["output_token_logprobs"]
        return {"tokens": [step[1] for step in steps], "logprobs": torch.tensor([step[0] for step in steps[1:]])}


def launch(arguments):
    if not ON_CPU:
        return subprocess.Popen([sys.executable, "-m", "sglang.launch_server", *arguments]).pid
    if child := os.fork():
        return child
    try:
        if "--tp-size" in arguments:  # otherwise SGLang wants a NUMA node for each rank
            os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"
        if "--speculative-algorithm" in arguments:
            importlib.import_module("sglang_operators").draft_with_triton()
        sys.argv[1:] = arguments
        del sys.modules["sglang.launch_server"]
        runpy.run_module("sglang.launch_server", run_name="__main__")
    except BaseException:
        traceback.print_exc()
    os._exit(1)


@contextlib.contextmanager
def serving(model, flags=()):
    reserved = socket.socket()  # it does not listen, so the server can bind the port, and nothing else is given it
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    server = Server(reserved.getsockname()[1])
    process = psutil.Process(launch([*map(str, ["--model-path", model, "--port", server.port, *FLAGS, *flags])]))
    try:
        while True:  # the harness limits the time
            if process.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("the server did not start")
            with contextlib.suppress(OSError):
                server.ask("model_info")
                break
            time.sleep(0.1)
        yield server
    finally:
        for member in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        reserved.close()


def score(model, prompt, flags=()):
    """``again`` scores the generated tokens as part of a prompt, so it checks decoding against prefill."""
    with serving(model, flags) as server:
        result = server.score(prompt)
        return result | {"again": server.score(result["tokens"], 1)["logprobs"][:-1]}
