"""The EXL3 benchmarks' tables and verdicts, on times that the tests supply."""

import pytest

from bench import exl3_dense, exl3_engine
from bench.exl3_dense import CUBLAS, FEW, HEAD, MANY, MARLIN, MUL1, OTHER_RATES, SHAPES, SOME, WIDE, Result
from bench.exl3_engine import BF16, EXL3, GPTQ, Speed
from bench.timing import check_target
from forkq_kernels.command.machine import Machine
from forkq_kernels.device import Gpu


def missed(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("MISSED")]


@pytest.fixture
def results():
    times = {CUBLAS: 20.0, MARLIN: 12.0, MUL1: 10.0} | dict.fromkeys(OTHER_RATES, 9.0)
    return {
        shape: Result(
            {name: dict.fromkeys((*FEW, *SOME, *MANY), time) for name, time in times.items()}, dict.fromkeys(times, 8.0)
        )
        for shape in (*SHAPES, HEAD)
    }


def test_one_slow_cell_misses_its_target(results, capsys):
    assert all(exl3_dense.check_targets(results))
    results[WIDE].times[MUL1][32] = 16.0
    assert exl3_dense.check_targets(results).count(False) == 1
    (line,) = missed(capsys)
    assert line == "MISSED 4 bits mul1, 8 to 64 rows, speed over Marlin: 0.75 (target: at least 1; guard: 0.77)"


@pytest.mark.parametrize(
    ("measured", "bounds", "verdict"),
    [
        (1.5, {"at_least": 1.5, "guard": 1.4}, "met"),
        (1.44, {"at_least": 1.5, "guard": 1.4}, "held"),
        (1.39, {"at_least": 1.5, "guard": 1.4}, "MISSED"),
        (13.2, {"at_most": 11.2, "guard": 13.6}, "held"),
        (13.7, {"at_most": 11.2, "guard": 13.6}, "MISSED"),
        (0, {"at_most": 0}, "met"),
        (float("nan"), {"at_most": 11.2, "guard": 13.6}, "MISSED"),
    ],
)
def test_a_guard_passes_a_missed_target_and_says_so(measured, bounds, verdict, capsys):
    assert check_target("speed", measured, **bounds) == (verdict != "MISSED")
    assert capsys.readouterr().out.split()[0] == verdict


def test_a_peer_that_did_not_run_is_no_win(results, capsys):
    results[WIDE].times[MARLIN].clear()
    exl3_dense.check_targets(results)
    assert ["over Marlin: nan" in line for line in missed(capsys)] == [True, True]


def test_a_table_has_each_rate_beside_both_peers_and_the_floor(monkeypatch, capsys):
    monkeypatch.setattr(exl3_dense, "marlin", lambda *shape: lambda x: x)
    device = Machine.here().device
    machine = Machine("", device, Gpu(0, 2), lambda calls: 7.0, cold_copies=lambda _: 2, read_floor_us=float)
    result = exl3_dense.measure(machine, (128, 128), {MUL1: (1, 2), "2:mcg": (1,)})
    assert {name: list(times) for name, times in result.times.items()} == {
        CUBLAS: [1, 2],
        MARLIN: [1, 2],
        MUL1: [1, 2],
        "2:mcg": [1],
    }
    assert result.floors == {MUL1: 8192, "2:mcg": 4096} and "| 2 bits mcg |" in capsys.readouterr().out


def test_the_whole_model_is_held_to_each_peer_and_to_compiling_nothing(capsys):
    def speed(rate, compilations=0):
        return Speed(dict.fromkeys(exl3_engine.BATCHES, rate), dict.fromkeys(exl3_engine.PROMPTS, 1.0), compilations)

    speeds = {
        (BF16, False): speed(100),
        (EXL3, False): speed(160),
        (GPTQ, False): speed(200),
        (EXL3, True): speed(9, 2),
    }
    assert exl3_engine.report(speeds) == [False, True, True, False, False]
    assert "EXL3, 4 bits, eager" in capsys.readouterr().out


def test_an_engine_that_did_not_run_is_no_win(capsys):
    model = exl3_engine.Model(EXL3, False)
    model.turns = [[1.0, 5.0, 3.0, 9.0, 7.0, 0], [2.0, 4.0, 3.0, 8.0, 8.0, 0]]
    assert model.speed() == Speed({1: 2, 16: 5, 64: 3}, {256: 8, 4096: 7}, 0)
    assert exl3_engine.report({(EXL3, False): model.speed()}) == [False, False, False, False, True]
    assert EXL3 in capsys.readouterr().out
