"""Tokens a second by the clock through `vllm serve`, under each value of VLLM_INT8_LM_HEAD and with vLLM's own heads.

The model has Qwen3-4B's shape and random weights, and each server needs 12 GiB of an otherwise idle GPU. Qwen3-8B's
shape needs 21 GiB. Its head is not tied, which vLLM's FP8 head requires. With --model the servers run one at a time,
and vLLM sizes the cache. Requests sample with top-k and top-p. Arguments after `--` go to `vllm serve`.

Random weights understate `exact` and `shortlist` in a batch. They recompute about 1000 and 500 rows for each request,
where a real head has about 260 and 500, and requests share hardly any. At batch 1 that is 1% of what the head reads.
"""

import argparse
import http.client
import json
import math
import re
import socket
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from .engines import START_SECONDS, UTILIZATION, Engine, EngineError, require_vllm, take_turns
from .timing import check_target, print_table, require_gpu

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
SHAPES = {
    "Qwen3-4B": QWEN3_4B,
    "Qwen3-8B": QWEN3_4B | {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False},
}
WEIGHTS_GIB = {"Qwen3-4B": 8, "Qwen3-8B": 17}  # with a quantized head
TOKEN_BYTES = 144 * 2**10  # in the cache
SWITCHES = {"off, as stock": "0", "1": "1", "exact": "exact", "shortlist": "shortlist"}
PEERS = {"vLLM FP8": "fp8_per_channel", "vLLM INT4": {"weight": "int4_per_group_32_asym"}}
BATCHES = (1, 8, 32)
GUARDS = {"exact": 0.99}  # it gains least, and on a slow host no more than the noise
TURNS = 9  # one server's turns can differ by more than the heads do


def weights_gib(log: str) -> float | None:
    """vLLM logs its figure before the patch quantizes the head."""
    if not (loaded := re.search(r"Model loading took (\S+) GiB", log)):
        return None
    head = re.search(r"takes (\d+) MiB; the (\d+) MiB weight is (freed|kept)", log)
    return float(loaded[1]) + ((int(head[1]) - int(head[2]) * (head[3] == "freed")) / 1024 if head else 0)


class Server(Engine):
    def __init__(self, label: str, gib: float, serve: list[str], tokens: int) -> None:
        self.switch, self.tokens = SWITCHES.get(label, "0"), tokens
        super().__init__(label, gib, {"VLLM_INT8_LM_HEAD": self.switch, "VLLM_LOGGING_LEVEL": "INFO"}, label in PEERS)
        self.serve = [*serve]
        if label in PEERS:
            self.serve += ["--quantization", "online"]
            self.serve += ["--quantization-config", json.dumps({"targets": {"lm_head": PEERS[label]}})]

    def arguments(self) -> list[str]:
        """A socket in its own folder, where a port could be taken before the server binds it."""
        return ["-m", "vllm.entrypoints.cli.main", "serve", *self.serve, "--uds", str(self.folder / "http")]

    def warm_up(self) -> None:
        self.expect("startup complete")
        log = self.log()
        if ("INT8 lm-head:" in log) != (self.switch != "0"):
            raise EngineError("it ignored the switch; install a wheel that has the int8-lm-head patch")
        if self.label in PEERS and re.search(r"\| unquantized .*\blm_head", log):
            raise EngineError("it left the head unquantized")
        self.weights_gib = weights_gib(log)
        for batch in BATCHES:
            self.tokens_per_second(batch, 8)

    def turn(self) -> list[float]:
        return [self.tokens_per_second(batch, self.tokens) for batch in BATCHES]

    def tokens_per_second(self, batch: int, tokens: int) -> float:
        body = {"prompt": [[100 + row] * 8 for row in range(batch)], "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(max(self.deadline - time.monotonic(), 1))
            connection.sock.connect(str(self.folder / "http"))
            begin = time.perf_counter()
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read().decode(errors="replace")
            seconds = time.perf_counter() - begin
        if response.status != 200:
            raise EngineError(f"it answered {response.status}: {answer}")
        return float(json.loads(answer)["usage"]["completion_tokens"] / seconds)


def report(model: str, servers: list[Server]) -> list[bool]:
    """The best of each server's turns."""
    timed = [server for server in servers if server.turns]
    rates = {server.label: [max(column) for column in zip(*server.turns, strict=True)] for server in timed}
    header = ["Head", *(f"Batch {batch}" for batch in BATCHES), "Weights, GiB"]
    print_table(f"{model}, tokens a second", header, ([s.label, *rates[s.label], s.weights_gib] for s in timed))
    print()
    stock, *modes = SWITCHES
    single = {label: rates.get(label, [math.nan])[0] for label in SWITCHES}
    return [
        check_target(f"× stock under {m}, batch 1", single[m] / single[stock], at_least=1.01, guard=GUARDS.get(m))
        for m in modes
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--shape", choices=SHAPES, default="Qwen3-4B", help="of the model with random weights")
    model.add_argument("--model", help="a real model, whose candidates are fewer than those of random weights")
    parser.add_argument("--turns", type=int, default=TURNS, help="for each server; its best one counts")
    parser.add_argument("--tokens", type=int, default=128, help="for each prompt, in each turn")
    parser.add_argument("--start-seconds", type=float, default=START_SECONDS, help="go on without slower servers")
    parser.add_argument("serve", nargs="*", help="more arguments for vllm serve")
    options = parser.parse_args()
    if min(options.turns, options.tokens) < 1:
        parser.error("--turns and --tokens must be at least 1")
    print(require_gpu())
    labels = [*SWITCHES, *PEERS]
    if not (require_vllm() / "model_executor/layers/quantization/online/lm_head.py").exists():
        print(f"{' and '.join(PEERS)} do not run here: this release cannot quantize a head")
        labels = [*SWITCHES]
    length, gib = options.tokens + 64, math.inf
    serve = ["--skip-tokenizer-init", "--max-model-len", str(length), "--max-num-seqs", str(max(BATCHES))]
    serve += ["--cudagraph-capture-sizes", *map(str, BATCHES)]
    if not options.model:
        cache = max(BATCHES) * length * TOKEN_BYTES
        gib = WEIGHTS_GIB[options.shape] + cache / 2**30
        serve += ["--load-format", "dummy", "--kv-cache-memory-bytes", str(cache)]
        serve += ["--gpu-memory-utilization", str(UTILIZATION)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[options.shape]))
        serve = [options.model or folder, *serve, *options.serve]
        servers = [Server(label, gib, serve, options.tokens) for label in labels]
        ran = take_turns(servers, options.start_seconds, options.turns)
    met = report(options.model or f"{options.shape} with random weights", servers)
    sys.exit(not (ran and all(met)))


if __name__ == "__main__":
    main()
