"""What the type checker adds to `check`: members and arguments that are not there, without false alarms."""

import subprocess
from pathlib import Path

import pytest

from forkq.check import check_series
from forkq.check.soundness import examine
from forkq.queue import Queue
from tests.tool.support import code, command_line

LIBRARY = {
    "demo/__init__.py": "",
    "demo/deep/__init__.py": "",
    "demo/deep/config.py": code("""
        from dataclasses import dataclass
        from .model import ModelConfig
        @dataclass
        class Config:
            model: ModelConfig
            draft: ModelConfig | None = None
    """),
    "demo/deep/model.py": code("""
        from dataclasses import dataclass
        @dataclass
        class ModelConfig:
            dtype: str = "half"
            def size(self, unit):
                return 1
    """),
    "demo/parts.py": code("""
        import enum
        import functools
        from typing import final
        import attrs
        import torch
        def register(name):
            def add(thing):
                return thing
            return add
        def traced(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper
        def with_device(function):
            def wrapper(*args, device=None, **kwargs):
                return function(*args, **kwargs)
            return wrapper
        @traced
        def bake(heat): ...
        @register("roast")
        def roast(heat): ...
        @with_device
        def grill(heat): ...
        async def wait(): ...
        def pair() -> tuple[int, int]:
            return 1, 2
        class Ink(enum.Enum):
            BLACK = 1
        class Paper(enum.Enum):
            SEPIA = 1
        @final
        class Oven:
            def __init__(self, heat): ...
        @register("stove")
        class Stove:
            def __init__(self, heat): ...
        @attrs.define
        class Pan:
            size: int
        class Runner:
            def run(self): ...
        class GpuRunner(Runner):
            def run(self, stream=None): ...
            def capture(self): ...
        class Cpu:
            def run(self, threads=1): ...
        class Options:
            def __init__(self, **values):
                for key, value in values.items():
                    setattr(self, key, value)
        class Layer(torch.nn.Module): ...
        def tag(config):
            config.tagged = True
    """),
    "demo/user.py": "from demo.deep.model import ModelConfig\ndef f(model: ModelConfig):\n    return model.size(1)\n",
    "demo/core.py": code("""
        from demo.deep.config import Config
        from demo.parts import Cpu, Ink, Layer, Options, Oven, Pan, Runner, Stove, bake, grill, pair, roast, wait
        def use(config: Config, runner: Runner, either: Cpu | Oven | Runner):
            config.old_fault
    """),
}


def patched(user, added):
    core = LIBRARY["demo/core.py"]
    user.pin(files=LIBRARY).change("p", f"{core}    {added}\n", core)
    return user


def problems(user, status):
    return user.json("check", status=status)["series"][0]["problems"]


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("config.model.keep_names", "ModelConfig has no attribute keep_names"),
        ("config.draft.keep_names", "ModelConfig has no attribute keep_names"),
        ("config.model.resize()", "ModelConfig has no attribute resize"),
        ("Ink.SEPIA", "Ink has no attribute SEPIA"),
        ("config.model.size(1, exact=True)", "`exact`"),
        ("config.model.size()", "`unit`"),
        ("Oven(220, fan=True)", "`fan`"),
        ("Stove(220, fan=True)", "`fan`"),
        ("bake(220, fan=True)", "`fan`"),
        ("roast(220, fan=True)", "`fan`"),
        ("Config(config.model, fan=True)", "`fan`"),
    ],
)
def test_a_certain_fault_fails_check(user, added, message):
    (problem,) = problems(patched(user, added), 1)
    assert (problem["patch"], problem["path"], problem["line"]) == ("p.patch", "demo/core.py", 5)
    assert message in problem["message"]


def test_working_code_raises_no_alarm(user):
    lines = [
        "runner.capture(), runner.run(stream=1), either.run(threads=2), config.draft.dtype",
        "config.tagged, Options(a=1).a, Layer(1)(2), Layer().weight, Pan(size=1), Pan(1).evolve, grill(1, device=0)",
        "config.fresh = 1",
        "hasattr(config, 'maybe') and config.model.maybe",
        "config.plugin  # type: ignore[attr-defined]",
        "config.other_plugin  # forkq: ignore",
        "vars(Oven).pop('x')",
        "try:\n        config.newer\n    except AttributeError:\n        pass",
    ]
    assert problems(patched(user, "\n    ".join(lines)), 0) == []


@pytest.mark.parametrize(
    ("added", "kind", "subject"),
    [
        ("runner.capture()", "member", "capture"),
        ("runner.run(stream=1)", "call", "run: it takes no argument `stream`"),
        ("grill(1, fan=True)", "call", "grill: it takes no argument `fan`"),
        ("Layer().scale", "member", "scale"),
        ("wait()", "type", "unused-coroutine: is not awaited"),
        ("a, b, c = pair()", "type", "invalid-assignment: values to unpack"),
        (
            "class Mine(Cpu):\n        def run(self): ...",
            "type",
            "incompatible-method-override: parameter `threads` is missing",
        ),
    ],
)
def test_a_doubtful_fault_is_a_finding_for_refresh_to_compare(user, added, kind, subject):
    checked = check_series(Queue(patched(user, added).root).series("demo/1.0"))
    findings = examine(checked.stack, checked.kernels, types=True)
    assert [(finding.kind, finding.subject, finding.certain) for finding in findings] == [(kind, subject, False)]


def test_what_torch_modules_have_or_get_registered_is_no_finding(user):
    patched(user, "Layer().register_buffer('scale', 1), Layer().scale, Layer().training")
    checked = check_series(Queue(user.root).series("demo/1.0"))
    assert examine(checked.stack, checked.kernels, types=True) == []


def test_supplying_one_of_the_arguments_that_upstream_forgot_is_no_fault(user):
    stock = "from dataclasses import dataclass\n@dataclass\nclass Box:\n    a: int\n    b: int\ndef f():\n    Box()\n"
    user.pin(files=LIBRARY | {"demo/core.py": stock}).change("p", stock.replace("Box()", "Box(a=1)"), stock)
    assert problems(user, 0) == []


def test_a_caller_in_a_file_that_no_patch_touches(user):
    model = LIBRARY["demo/deep/model.py"]
    user.pin(files=LIBRARY).change("p", model.replace("unit", "unit, exact"), model, "demo/deep/model.py")
    (problem,) = problems(user, 1)
    assert (problem["patch"], problem["path"]) == ("p.patch", "demo/user.py")


def test_an_adapter_is_type_checked_only_where_it_is_reached(user):
    patched(user, "from demo.forkq_kernels import reached")
    for name in ("reached.py", "unreached.py"):
        user.kernel(name, "from demo.parts import Ink\nInk.SEPIA\n")
    assert [(p["patch"], p["path"]) for p in problems(user, 1)] == [("p.patch", "kernels/reached.py")]


def test_building_does_not_run_the_type_checker(user, tmp_path):
    assert patched(user, "Ink.SEPIA").build().is_file()
    assert not (tmp_path / "cache/unpacked").exists()


def test_the_users_settings_and_packages_do_not_count(user, tmp_path, monkeypatch):
    patched(user, "Ink.SEPIA, Layer().weight")
    (tmp_path / "packages/torch").mkdir(parents=True)
    (tmp_path / "packages/torch/__init__.py").write_text("class nn:\n    class Module: ...\n")
    (tmp_path / "ty").mkdir()
    for path in ("ty.toml", "ty/ty.toml"):
        (tmp_path / path).write_text("[src]\nexclude = ['**']\nnonsense = 1\n")
    for name, value in {"PYTHONPATH": "packages", "XDG_CONFIG_HOME": "", "TY_CONFIG_FILE": "ty.toml"}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert [problem["message"] for problem in problems(user, 1)] == ["Ink has no attribute SEPIA"]


def test_a_half_unpacked_release_is_completed_by_concurrent_checks(user, tmp_path):
    problems(patched(user, "config.model.keep_names"), 1)
    (unpacked,) = Path(tmp_path, "cache/unpacked").iterdir()
    (unpacked / "demo/deep/model.py").write_text("")
    (unpacked / "demo/deep/config.py").unlink()
    checks = [subprocess.Popen(command_line("-C", user.root, "check"), stdout=subprocess.PIPE) for _ in range(2)]
    assert all(b"has no attribute keep_names" in check.communicate()[0] for check in checks)


def test_a_file_that_is_not_utf8_is_passed_over(user):
    user.pin(files=LIBRARY | {"demo/old.py": b"# coding: latin-1\nA = '\xe9'\n"})
    user.add("p", b"--- a/demo/old.py\n+++ b/demo/old.py\n@@ -1,2 +1,3 @@\n # coding: latin-1\n A = '\xe9'\n+B = 1\n")
    assert user.json("check")["ok"]
