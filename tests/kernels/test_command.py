"""``python -m forkq_kernels``. Without a GPU the kernels run in the interpreter, and the tests supply the clock."""

import math
import random
from dataclasses import replace

import pytest
import torch
import triton

from forkq_kernels import int8_head, tuning
from forkq_kernels.command import catalog, exl3_layers
from forkq_kernels.command.catalog import layer_named
from forkq_kernels.command.cli import main
from forkq_kernels.command.layer import TOLERANCE, worst_row
from forkq_kernels.command.machine import Machine
from forkq_kernels.device import Gpu, assuming, gpu_of
from forkq_kernels.exl3 import linear as linear_module
from forkq_kernels.int8_head import exact, shortlist
from forkq_kernels.tuning import Table

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
DENSE = "exl3:256x128:4:mcg"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("FORKQ_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "shipped")


class Clock:
    """Prices the plan that is being timed, and lets a second pass."""

    def __init__(self, price):
        self.price, self.now, self.timed = price, 0.0, []

    def __call__(self, calls):
        self.now += 1
        plans = list(gpu_of(torch.device(DEVICE)).table.entries.values())
        self.timed += plans
        return self.price(*(plans[0] if plans else ()))

    def machine(self):
        gpu = Gpu(0, 2, tuning.load("Test GPU"))
        return Machine("Test GPU", DEVICE, gpu, self, lambda: self.now, lambda _: 2, lambda nbytes: 5.0)


def valley(config):
    """The default has two stages fewer and half the block_n."""
    return 10.0 + 2 * abs(config.num_stages - 5) + 3 * abs(math.log2(config.block_n / 128))


def tuned():
    return tuning.load("Test GPU").entries


def tune(clock, *arguments):
    return main(["tune", DENSE, "--rows", "1", *arguments], clock.machine())


def test_tune_descends_to_the_fastest_plan_and_check_then_covers_it(capsys):
    assert tune(Clock(valley), "--rows", "1,2") == 0
    assert {key: (plan[0].block_n, plan[0].num_stages) for key, plan in tuned().items()} == {
        (DENSE, 1): (128, 5),
        (DENSE, 2): (128, 5),
    }
    assert f"{DENSE}, 1 rows: 17.0 µs, now 10.0 µs" in (out := capsys.readouterr().out) and "Time ran out" not in out
    assert main(["check", DENSE, "--rows", "2"], Clock(valley).machine()) == 0
    assert f"ok     {DENSE} (tuned)" in capsys.readouterr().out


def test_tune_keeps_to_its_budget_and_goes_on_from_the_table(capsys):
    assert tune(clock := Clock(valley), "--seconds", "4") == 0
    assert clock.now <= 1 + 4 + 4  # the default, the trials, and the winner twice beside the default
    assert valley(*tuned()[DENSE, 1]) == 14 and "Time ran out before 1 were finished" in capsys.readouterr().out
    before = tuned()[DENSE, 1]
    assert tune(clock := Clock(valley)) == 0
    assert clock.timed[1] == before and valley(*tuned()[DENSE, 1]) == 10


def test_noise_wins_nothing():
    lucky = iter([5.0])
    assert tune(Clock(lambda config: next(lucky, 10.0) if config.num_stages == 4 else 10.0)) == 0
    assert tune(Clock(lambda config: 9.8 if config.num_stages == 4 else 10.0)) == 0
    assert not tuned()


def test_a_stale_winner_gives_way_to_the_default(tmp_path):
    assert tune(Clock(lambda config: 5.0 if config.num_stages == 4 else 10.0), "--out", str(tuning.SHIPPED)) == 0
    assert tuned()[DENSE, 1][0].num_stages == 4 and not list(tuning.cache_folder().glob("*"))
    assert tune(Clock(lambda config: 10.0)) == 0
    assert tuned()[DENSE, 1][0].num_stages == 3


def spoil(monkeypatch, when):
    """Make the product lose four outputs of its last row, under the configurations that ``when`` picks."""
    multiply = linear_module.multiply

    def spoiled(x, weight, config):
        partials = multiply(x, weight, config)
        if when(config, partials.shape[1]):
            partials[:, -1, :4] = 0
        return partials

    monkeypatch.setattr(linear_module, "multiply", spoiled)


def test_a_fast_plan_is_rejected_if_it_is_wrong_for_part_of_its_class_or_does_not_launch(monkeypatch, capsys):
    def price(config):
        if config.num_warps == 4:
            raise triton.OutOfResources(2, 1, "shared memory")
        return 1.0 if config.block_n == 128 else 10.0 - (config.num_stages == 4)

    spoil(monkeypatch, lambda config, rows: config.block_n == 128 and rows == 3)
    assert tune(Clock(price), "--rows", "4") == 0
    assert tuned()[DENSE, 4][0][1:5] == (64, 64, 2, 4)
    assert "Rejected for a wrong result; please report this: block_m=8 block_n=128" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["check", "bench", "tune"])
def test_a_wrong_kernel_fails_each_subcommand_and_the_other_layers_go_on(command, monkeypatch, capsys):
    spoil(monkeypatch, lambda config, rows: True)
    assert main([command, DENSE, "head:64x100", "--rows", "2"], Clock(lambda *_: 10.0).machine()) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [DENSE in line for line in lines if "FAILED" in line] == [True]
    assert any("head:64x100" in line for line in lines) and not tuned()


def test_a_kernel_that_raises_fails_the_check_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr(exl3_layers, "random_packed", lambda *_, **__: 1 / 0)
    assert main(["check", DENSE], Clock(valley).machine()) == 1
    assert "ZeroDivisionError: division by zero" in capsys.readouterr().out


@pytest.mark.parametrize("first", [0.0, 1.0])
@pytest.mark.parametrize("lack", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory"), None])
def test_running_out_of_memory_neither_blames_a_kernel_nor_hides_a_mismatch(first, lack, monkeypatch, capsys):
    def error(self, weights, rows, *_):
        if rows > 1:
            raise lack or torch.empty(2**60, dtype=torch.int8)  # the CPU allocator's own error
        return first

    monkeypatch.setattr(type(layer_named(DENSE)), "error", error)
    assert main(["check", DENSE, "--rows", "1,2"], Clock(valley).machine()) == 1
    out = capsys.readouterr().out
    assert ("Do not serve" in out, "out of memory; free some" in out) == (bool(first), not first)


def test_each_mode_of_the_head_is_held_to_the_unquantized_weight(monkeypatch, capsys):
    """The kernels and their references agree here, but on the logits of another weight."""
    fill = int8_head.QuantizedHead.fill
    monkeypatch.setattr(int8_head.QuantizedHead, "fill", lambda head, weight: fill(head, weight.flip(0)))
    assert main(["check", "head:64x2000", "--rows", "2"], Clock(valley).machine()) == 1
    assert capsys.readouterr().out.count("FAILED") == len(int8_head.MODES)


@pytest.mark.parametrize("module", [exact, shortlist])
def test_each_mode_of_the_head_runs_its_own_kernels(module, monkeypatch, capsys):
    for name, kernel in list(vars(module).items()):
        if isinstance(kernel, triton.KernelInterface):
            monkeypatch.setattr(module, name, None)
    assert main(["check", "head:64x2000", "--rows", "2"], Clock(valley).machine()) == 1
    assert f"FAILED head:64x2000 {module.__name__.rpartition('.')[2]}" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [1, 2])
def test_the_check_of_one_ranks_experts_always_reaches_one(rows, monkeypatch):
    layer = layer_named("experts:1of64x128x128:top2:2:mcg")
    weights = layer.weights(DEVICE)
    assert layer.error(weights, rows, DEVICE) <= TOLERANCE
    monkeypatch.setattr(layer, "run", lambda weights, inputs, mode: 2 * layer.expected(weights, inputs))
    assert all(layer.error(weights, rows, DEVICE) > TOLERANCE for _ in range(10))


def test_one_bad_row_or_a_nan_is_a_mismatch():
    expected = torch.randn(100_000, 4)
    for spoiled in (expected[7] * 1.1, torch.nan):
        result = expected.clone()
        result[7] = spoiled
        assert worst_row(result, expected) > TOLERANCE
    assert worst_row(expected.bfloat16(), expected) < TOLERANCE


def test_bench_prints_a_markdown_table(capsys):
    def microseconds(calls):
        return 20.0 if calls[0]() is None else 10.0  # cuBLAS's call returns nothing

    machine = replace(Clock(None).machine(), microseconds=microseconds)
    assert main(["bench", DENSE, "experts:2x128x128:top1:2:mcg", "--rows", "2"], machine) == 0
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[3:]]
    assert len(rows) == 4 and rows[2] == [DENSE, "2", "no", "10.0", "20.0", "2.00×", "5.00", "50%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check llama", "Write exl3:INPUTS"),
        ("check exl3:100x128:4:mul1", "multiples of 128, and 100 is not"),
        ("check exl3:128x128:2.5:mcg", "the mcg codebook comes in 1, 2"),
        ("check exl3:128x128:4:mul2", "unknown EXL3 codebook"),
        ("check experts:4x128x128:top5:2:mcg", "only 4 experts"),
        ("check fp8:128x128:3x32:e8m0", "powers of two"),
        (f"check fp8:{10**30}x128:32x32:e8m0", "argument LAYER: fp8:"),
        (f"check fp8:{2**30}x{2**30}x{2**30}:32x32:e8m0", "overflow"),
        ("check fp8:128x128:32x32:e8m0:rope", "whole heads"),
        ("check head:40000x8", "at most 32768"),
        (f"check head:64x{10**23}", "a size is at most 2147483647"),
        (f"check --rows {10**23}", "up to 2147483647"),
        ("bench --seconds 5", "unrecognized arguments: --seconds"),
        ("bench --rows 1,0", "'0' is not a positive"),
        ("tune --seconds soon", "'soon' is not a positive"),
    ],
)
def test_wrong_usage_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_tune_refuses_before_it_spends_time(tmp_path, capsys):
    (tmp_path / "file").touch()
    clock = Clock(valley)
    assert tune(clock, "--out", str(tmp_path / "file/tuned")) == tune(clock, "--rows", "5000") == 1
    errors = capsys.readouterr().err
    assert "Choose a folder with --out" in errors and f"{DENSE} up to 1024" in errors and not clock.timed


def test_the_usual_layers_are_spelled_as_the_kernels_look_them_up():
    names = [*catalog.CHECKED, *catalog.TIMED]
    assert [layer_named(name).name for name in names] == names


class Watched(Table):
    hits = 0

    def find(self, layer, rows):
        plan = super().find(layer, rows)
        self.hits += plan is not None
        return plan


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("exl3:256x128:3:mcg+128:2:3inst", 16),
        ("experts:2of3x128x128:top2:2:mcg+3:mul1", 4),
        ("fp8:544x100:1x32:e8m0", 8),
        ("fp8:256x128:128x128:fp32", 64),
        ("fp8:2x512x64:32x32:e8m0:rope", 4),
        ("head:200x300", 16),
    ],
)
def test_the_kernels_follow_a_table_and_distant_plans_are_right(name, size):
    layer, choose = layer_named(name), random.Random(0).choice
    weights, gpu = layer.weights(DEVICE), Gpu(90, 2)
    for plan in dict.fromkeys(layer.starts(size, gpu)):
        for _ in range(12 if plan else 0):
            plan = choose(layer.neighbours(plan, size, gpu))
        table = Watched({(name, size): plan})
        with assuming(gpu_of(torch.device(DEVICE))._replace(table=table)):
            assert layer.error(weights, size - 1, DEVICE) <= TOLERANCE, plan
        assert table.hits


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["check", f"bench {DENSE}", "tune exl3:4096x4096:4:mul1 --rows 4 --seconds 60"])
def test_on_this_gpu(command, capsys):
    assert main(command.split()) == 0
    out = capsys.readouterr().out
    assert torch.cuda.get_device_name() in out and "Rejected" not in out
