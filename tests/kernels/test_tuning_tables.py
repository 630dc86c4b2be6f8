"""Tuning tables: how they are found, when they are ignored, and that the kernels follow them."""

import json
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch
import triton

from forkq_kernels import device, tuning
from forkq_kernels.device import Gpu
from forkq_kernels.exl3.heuristics import gemm_config, linear_plan
from forkq_kernels.exl3.packed import Shape
from forkq_kernels.launch_config import LaunchConfig
from tests.tool.conftest import demo, isolated, user  # noqa: F401  (fixtures)
from tests.tool.support import CORE, ROOT

GPU = "NVIDIA GB10, 48 SMs"
DENSE, HEAD = "exl3:256x128:4:mul1", "head:64x100"
SHAPE = Shape(256, ((128, 64, "mul1"),), 128)
FIRST, SECOND = (LaunchConfig(8, 64, 64, 2, 4, split_k=2),), (LaunchConfig(8, 128, 64, 4, 2),)
ENTRIES = {(DENSE, 4): FIRST, (DENSE, 64): (), (HEAD, 4): SECOND}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("FORKQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "shipped")
    path = tuning.cache_folder() / tuning.file_name(GPU)
    tuning.write(path, GPU, ENTRIES)
    return path


def test_the_shipped_tables_are_for_todays_kernels(monkeypatch, caplog):
    """After changing a kernel, tune again on that GPU, or delete its table."""
    paths = sorted(tuning.SHIPPED.glob("*.json"))
    for path in paths:
        monkeypatch.setattr(triton, "__version__", path.stem.partition(".triton-")[2])
        assert tuning.read(path, json.loads(path.read_bytes())["gpu"]) and not caplog.text
    assert paths


def test_the_users_table_overrules_the_shipped_one_entry_by_entry(table, caplog):
    tuning.write(tuning.SHIPPED / table.name, GPU, {(DENSE, 4): SECOND, (DENSE, 8): SECOND})
    assert tuning.load(GPU).entries == ENTRIES | {(DENSE, 8): SECOND}
    assert not tuning.load("NVIDIA GB10, 4 SMs").entries and not caplog.text


def test_a_device_gets_the_table_of_its_name_and_size(table, monkeypatch):
    properties = SimpleNamespace(name="NVIDIA GB10", multi_processor_count=48, major=12, minor=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    gpu = device._query.__wrapped__(torch.device("cuda"))
    assert gpu[:2] == (121, 48) and gpu.table.entries == ENTRIES


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b'"block_n": 128', b'"block_n": 256'),
        lambda data: data.replace(b"checksum", b"sum"),
        lambda _: b"",
        lambda _: b"[]",
        lambda _: b"null",
        lambda _: b"\xff\xfe\x00",
        lambda _: b"[" * 100_000,
    ],
)
def test_a_damaged_table_is_ignored_with_a_warning(table, caplog, damage):
    tuning.write(tuning.SHIPPED / table.name, GPU, {(DENSE, 4): SECOND})
    table.write_bytes(damage(table.read_bytes()))
    assert tuning.load(GPU).entries == {(DENSE, 4): SECOND}
    assert f"{table}: it is damaged" in caplog.text and "forkq_kernels tune" in caplog.text


def test_a_table_is_only_for_its_gpu_and_its_triton(table, caplog, monkeypatch):
    shutil.copy(table, table.with_name(tuning.file_name("Other")))
    assert not tuning.load("Other").entries and f"written as {table.name}" in caplog.text
    monkeypatch.setattr(triton, "__version__", "9.1.0")
    assert not tuning.load(GPU).entries and "another release of Triton than 9.1.0" in caplog.text
    table.with_name(tuning.file_name(GPU)).mkdir()
    assert not tuning.load(GPU).entries and "cannot be read" in caplog.text


@pytest.mark.parametrize("name", ["mine.json", "my-{}.json", "{} (1).json"])
def test_a_renamed_table_is_reported_unless_it_is_a_spare_copy_or_another_gpus(table, caplog, name):
    shutil.copy(table, table.with_name(name.format(table.stem)))
    assert tuning.load(GPU).entries and not tuning.load("Other").entries and not caplog.text
    table.unlink()
    assert not tuning.load(GPU).entries and f"it was renamed. Name it {table.name} again" in caplog.text


def test_a_folder_of_tables_that_cannot_be_listed_is_reported(table, caplog):
    shutil.rmtree(table.parent)
    assert not tuning.load(GPU).entries and not caplog.text
    table.parent.touch()
    assert not tuning.load(GPU).entries and "cannot be read" in caplog.text


@pytest.mark.parametrize(
    ("changed", "kept"),
    [
        ("exl3/pack.py", {DENSE, HEAD}),
        ("exl3/trellis.py", {HEAD}),
        ("int8_head/gemm.py", {DENSE}),
        ("device.py", set()),
    ],
)
def test_changing_a_kernel_outdates_its_family(table, caplog, monkeypatch, tmp_path, changed, kept):
    monkeypatch.setattr(tuning, "KERNELS", shutil.copytree(tuning.KERNELS, tmp_path / "kernels"))
    with (tuning.KERNELS / changed).open("a") as source:
        source.write("CHANGED = True\n")
    assert {layer for layer, _ in tuning.load(GPU).entries} == kept
    assert ("have changed since it was tuned" in caplog.text) == (len(kept) < 2)


def test_a_family_that_the_queue_did_not_take_causes_no_warning(table, caplog, monkeypatch, tmp_path):
    shutil.copytree(tuning.KERNELS, tmp_path / "kernels", ignore=shutil.ignore_patterns("exl3"))
    monkeypatch.setattr(tuning, "KERNELS", tmp_path / "kernels")
    assert tuning.load(GPU).entries and not caplog.text


def test_a_shipped_table_for_another_triton_is_passed_over_in_silence(table, caplog, monkeypatch):
    tuning.SHIPPED.mkdir()
    table.rename(tuning.SHIPPED / table.name)
    monkeypatch.setattr(triton, "__version__", "9.1.0")
    assert not tuning.load(GPU).entries and not caplog.text


def test_an_entry_serves_its_layer_and_size_class_alone():
    plain, tuned = Gpu(121, 48), Gpu(121, 48, tuning.Table(ENTRIES))
    changed = {rows for rows in range(1, 1100) if linear_plan(SHAPE, rows, tuned) != linear_plan(SHAPE, rows, plain)}
    assert changed == {3, 4, *range(33, 65)}
    assert (linear_plan(SHAPE, 3, tuned), linear_plan(SHAPE, 33, tuned)) == (FIRST, ())
    other = SHAPE._replace(runs=((128, 48, "mul1"),))
    assert linear_plan(other, 4, tuned) == (gemm_config(other, 4, plain),)


def test_a_committed_table_passes_the_check_and_is_read_from_the_wheel(demo, tmp_path):  # noqa: F811
    shutil.copytree(ROOT / "kernels", demo.root / "kernels", dirs_exist_ok=True)
    tuning.write(demo.root / "kernels/tuned" / tuning.file_name(GPU), GPU, ENTRIES)
    demo.change("tuned", "from demo.forkq_kernels import tuning\n" + CORE)
    assert demo.run("check") == "demo/1.0: ok\n"
    with zipfile.ZipFile(demo.build()) as wheel:
        wheel.extractall(tmp_path / "site")
    script = f"from demo.core import tuning; print(sorted(tuning.load({GPU!r}).entries.items()))"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True)
    assert output.strip() == str(sorted(ENTRIES.items()))
