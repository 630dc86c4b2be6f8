"""Tokens a second by the clock through `vllm serve`, under each value of VLLM_INT8_LM_HEAD and with vLLM's own heads.

The model has Qwen3-4B's shape and random weights, unless --model names another. Requests sample with top-k and top-p.
Arguments after `--` go to `vllm serve`. The GPU must be otherwise idle.
"""

import argparse
import http.client
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.int8_head_engine import SWITCHES
from bench.timing import check_target, print_table, require_gpu

QWEN3_4B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes an outside address to learn its own
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it compiles for minutes at first use
    "VLLM_USE_DEEP_GEMM": "0",
}
PEERS = {"vLLM FP8": "fp8_per_channel", "vLLM INT4": {"weight": "int4_per_group_32_asym"}}
BATCHES = (1, 8, 32)
REPEATS = 5
START_SECONDS = 900


class ServerError(Exception):
    pass


def request(port: int, path: str, body: dict[str, Any]) -> bytes:
    """Straight to the server, whatever proxy the environment names."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    try:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise ServerError(f"{path} answered {response.status}: {response.read().decode(errors='replace')}")
        return response.read()
    finally:
        connection.close()


@contextmanager
def serving(switch: str, arguments: list[str]) -> Iterator[int]:
    """The port of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = ENVIRONMENT | dict(os.environ) | {"VLLM_INT8_LM_HEAD": switch, "PYTHONSAFEPATH": "1"}
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while b"startup complete" not in (output := Path(log.name).read_bytes()):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise ServerError("it did not start")
                time.sleep(1)
            if (b"INT8 lm-head:" in output) != (switch != "0"):
                raise ServerError("it ignored the switch; install a wheel that has the int8-lm-head patch")
            yield port
        except (ServerError, OSError) as error:
            ending = Path(log.name).read_text(errors="replace")[-8000:]
            raise ServerError(f"{error}; its log ends:\n{ending}") from None
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                server.terminate()
                server.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # its workers too
            server.wait()


def tokens_per_second(port: int, batch: int, tokens: int) -> float:
    prompts = [[100 + row] * 8 for row in range(batch)]
    body = {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}
    rates = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        made = json.loads(request(port, "/v1/completions", body))["usage"]["completion_tokens"]
        rates.append(made / (time.perf_counter() - start))
    return float(statistics.median(rates[1:]))


def measure(model: str, arguments: list[str], tokens: int) -> dict[str, list[float]]:
    """Each head's rate at each of BATCHES."""
    sizes = ["--max-model-len", str(tokens + 64), "--max-num-seqs", str(max(BATCHES))]
    heads: dict[str, tuple[str, list[str]]] = {label: (switch, []) for label, switch in SWITCHES.items()}
    for label, scheme in PEERS.items():
        heads[label] = "0", ["--quantization-config", json.dumps({"targets": {"lm_head": scheme}})]
    rates = {}
    for label, (switch, own) in heads.items():
        try:
            with serving(switch, [model, "--skip-tokenizer-init", *sizes, *own, *arguments]) as port:
                rates[label] = [tokens_per_second(port, batch, tokens) for batch in BATCHES]
        except (ServerError, OSError) as error:
            if label not in PEERS:
                sys.exit(f"vllm serve failed with VLLM_INT8_LM_HEAD={switch}: {error}")
            print(f"{label} does not serve here: {error}")
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model, whose candidates are fewer than those of random weights")
    parser.add_argument("--tokens", type=int, default=512, help="for each prompt")
    parser.add_argument("serve", nargs="*", help="more arguments for vllm serve")
    options = parser.parse_args()
    print(require_gpu())
    if not (find_spec("vllm") and find_spec("vllm.forkq_kernels")):
        sys.exit("This benchmark needs the patched vLLM. Install the wheel from `make wheels` into this Python.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_4B))
        dummy = [] if options.model else ["--load-format", "dummy"]
        rates = measure(options.model or folder, [*dummy, *options.serve], options.tokens)
    header = ["Head", *(f"Batch {batch}" for batch in BATCHES)]
    title = f"{options.model or 'Qwen3-4B with random weights'}, tokens a second"
    print_table(title, header, ([label, *row] for label, row in rates.items()))
    stock, *modes = SWITCHES
    met = [
        check_target(f"× stock under {mode}, batch 1", rates[mode][0] / rates[stock][0], at_least=1.01)
        for mode in modes
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
