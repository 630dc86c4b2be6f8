"""How the benchmarks start engines side by side and time them in turns, with stand-ins for vLLM."""

import math
import sys

import pytest

from bench import engines, int8_head_serve
from bench.engines import ROUNDS, Engine, in_groups, take_turns

# It serves as `vllm serve` does, but `exact` dies in its first turn, and a peer does not load.
SERVER = """
import http.server, json, os, socketserver, sys
switch = os.environ["VLLM_INT8_LM_HEAD"]
if "--quantization-config" in sys.argv:
    sys.exit("ValueError: no kernel\\nRuntimeError: Engine core initialization failed.")
class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_): pass
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if switch == "exact" and body["max_tokens"] == 128:
            os._exit(1)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"usage": {"completion_tokens": 1}}')
server = socketserver.UnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], Handler)
with open(os.path.join(sys.argv[2], "config.json")) as config:
    print(f"Model loading took {8 if json.load(config)['tie_word_embeddings'] else 16} GiB")
if switch != "0":
    print(f"INT8 lm-head: takes 512 MiB; the 1024 MiB weight is {'freed' if switch == '1' else 'kept'}.")
print("Application startup complete.")
server.serve_forever()
"""


class StandIn(Engine):
    def __init__(self, label, gib=1, script="print('ready'); input()", order=None):
        super().__init__(label, gib, {})
        self.script, self.order = script, [] if order is None else order

    def arguments(self):
        return ["-c", self.script]

    def warm_up(self):
        self.expect("ready")

    def turn(self):
        self.order.append(self.label)
        return [1.0]


@pytest.fixture(autouse=True)
def large_gpu(monkeypatch):
    monkeypatch.setattr(engines, "room", lambda: (139, 3, 8))


@pytest.mark.parametrize(
    ("free", "most", "expected"),
    [(139, 8, ["abcd"]), (139, 3, ["abc", "d"]), (23, 8, ["ac", "b", "d"]), (5, 8, [*"abcd"]), (139, 0, [*"abcd"])],
)
def test_groups_fit_the_memory_and_the_cores(free, most, expected):
    wanted = [StandIn(label, gib) for label, gib in zip("abcd", (7, 16, 7, 16), strict=True)]
    assert ["".join(engine.label for engine in group) for group in in_groups(wanted, free, 3, most)] == expected


def test_an_engine_of_unknown_size_runs_alone():
    assert len(in_groups([StandIn("a", math.inf), StandIn("b")], 139, 3, 8)) == 2


def test_the_others_take_turns_when_one_crashes_and_one_hangs(capsys):
    order = []
    group = [StandIn("a", order=order), StandIn("crash", script="1 / 0"), StandIn("hang", script="input()")]
    group.append(StandIn("b", order=order))
    assert not take_turns(group, start_seconds=3)
    assert order == ["a", "b"] * ROUNDS
    assert all(engine.process.returncode is not None for engine in group)
    out = capsys.readouterr().out
    assert "crash does not run here: ZeroDivisionError" in out and "hang does not run here: it took too long" in out


def test_an_exception_without_a_message_is_the_cause_and_not_an_earlier_warning(capsys):
    assert not take_turns([StandIn("bare", script="print('ImportError: harmless'); assert 0")])
    assert "bare does not run here: AssertionError;" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "shape", "gib", "turns"),
    [
        ([], "Qwen3-4B", {"off, as stock": "8.00", "1": "7.50", "shortlist": "8.50"}, int8_head_serve.TURNS),
        (
            ["--shape", "Qwen3-8B", "--turns", "5"],
            "Qwen3-8B",
            {"off, as stock": "16.0", "1": "15.5", "shortlist": "16.5"},
            5,
        ),
    ],
)
def test_a_failed_server_leaves_the_others_in_the_table(tmp_path, monkeypatch, capsys, flags, shape, gib, turns):
    for name, text in {"entrypoints/cli/main.py": SERVER, "__init__.py": "", "forkq_kernels/__init__.py": ""}.items():
        (path := tmp_path / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (online := tmp_path / "vllm/model_executor/layers/quantization/online").mkdir(parents=True)
    (online / "lm_head.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["int8_head_serve", *flags, "--", "--enforce-eager"])
    monkeypatch.setattr(int8_head_serve, "require_gpu", str)
    with pytest.raises(SystemExit) as ended:
        int8_head_serve.main()
    assert ended.value.code
    out, progress = capsys.readouterr()
    assert progress.count("shortlist took its turn") == turns
    lines = out.splitlines()
    assert f"{shape} with random weights, tokens a second" in lines
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")][2:]
    assert {row[1]: row[-2] for row in rows} == gib
    assert "vLLM FP8 does not run here: ValueError: no kernel" in lines
    assert any(line.startswith("MISSED × stock under exact") for line in lines)


@pytest.mark.parametrize(
    ("best", "verdicts"), [(102, [True, True, True]), (100, [False, True, False]), (98, [False, False, False])]
)
def test_every_mode_must_gain_but_exact_need_only_keep_level(best, verdicts):
    servers = [int8_head_serve.Server(label, 1, [], 8) for label in int8_head_serve.SWITCHES]
    for server in servers:
        server.weights_gib, server.turns = 8, [[50, 1, 1], [100 if server.switch == "0" else best, 1, 1]]
    assert int8_head_serve.report("A model", servers) == verdicts


@pytest.mark.parametrize("flags", [["--turns", "0"], ["--tokens", "-1"], ["--shape", "Qwen3-8B", "--model", "mine"]])
def test_flags_that_would_time_nothing_or_another_model_are_refused(monkeypatch, capsys, flags):
    monkeypatch.setattr(sys, "argv", ["int8_head_serve", *flags])
    with pytest.raises(SystemExit) as ended:
        int8_head_serve.main()
    assert ended.value.code == 2 and flags[0] in capsys.readouterr().err.splitlines()[-1]
