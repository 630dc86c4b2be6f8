"""Which layer may import which."""

import ast
import re
import subprocess
import sys
from importlib import import_module

import pytest

from forkq.cli import forkq
from forkq.queue import Queue
from tests.tool.support import ROOT, invoke

ENGINES = {"vllm", "sglang"}
LAYERS = [
    {"aliases", "base"},
    {"patch"},
    {"upstream"},
    {"queue"},
    {"check", "merge"},
    {"outputs"},
    {"importer", "refresh", "review"},
    {"api", "commands", "cli", "__init__", "__main__"},
]
RELEASED_MODULES = """
    apply archive cache check checkout cli commands diff errors export fetch fingerprints git header importer index
    install limits manifest merge metadata patch pin pinning pipconfig placement queue reader refresh review seriesfile
    snapshot soundness sourcebuild syntax tags text transaction tree upstream wheel zipwriter
"""


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_under(folder):
    return {path.relative_to(ROOT).as_posix(): set(imported(path)) for path in (ROOT / folder).rglob("*.py")}


def tops(modules):
    return {module.partition(".")[0] for module in modules}


def test_the_tool_knows_no_tensors_and_no_engine():
    modules = set().union(*imports_under("tools/forkq").values())
    assert "click" in tops(modules)
    assert tops(modules).isdisjoint({"torch", "triton", "numpy", "forkq_kernels", "kernels", "bench", *ENGINES})


def test_the_tool_imports_only_from_its_own_layer_or_a_lower_one():
    level = {name: index for index, names in enumerate(LAYERS) for name in names}
    for path, modules in imports_under("tools/forkq").items():
        own = level[path.split("/")[2].removesuffix(".py")]
        reached = {module.split(".")[1] for module in modules if module.startswith("forkq.")} - {"__version__"}
        assert {name for name in reached if level[name] > own} == set(), path


def test_few_modules_lie_outside_the_layers():
    assert len(list((ROOT / "tools/forkq").glob("*.py"))) <= 8


@pytest.mark.parametrize("name", RELEASED_MODULES.split())
def test_a_released_module_name_imports_the_module_itself(name):
    script = f"import sys, forkq.{name} as old; from forkq import {name} as too; assert old is too is sys.modules[old.__name__]"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_module_of_a_moved_package_is_not_loaded_twice():
    assert import_module("forkq.install.locate") is import_module("forkq.outputs.install.locate")


def test_kernels_import_no_engine_and_adapters_only_their_own():
    allowed = {"vllm": {"vllm", "b12x"}, "sglang": {"sglang"}}
    for path, modules in imports_under("kernels").items():
        engine = path.split("/")[2] if path.startswith("kernels/adapters/") else None
        assert tops(modules) - sys.stdlib_module_names <= {"torch", "triton", *allowed.get(engine, ())}, path
        assert not [module for module in modules if "forkq_kernels" in module], f"{path} must import kernels relatively"
        assert not re.search(r"(vllm|sglang)\.(__version__|version)\b", (ROOT / path).read_text()), path
        if path.startswith("kernels/adapters/") and path.endswith("__init__.py"):
            assert len(ast.parse((ROOT / path).read_bytes()).body) == 1, f"{path} must hold only its docstring"


def test_patches_are_hooks():
    lengths = [len(path.read_text().splitlines()) for path in ROOT.glob("diffs/*/*/*.patch")]
    assert sum(lengths) / len(lengths) <= 130
    diffs = [diff for series in Queue(ROOT).all_series() for patch in series.patches() for diff in patch.files]
    assert max(len(hunk.new) for diff in diffs for hunk in diff.hunks if not hunk.old) <= 80


def test_patches_import_only_their_engines_adapters_and_test_no_version():
    for series in Queue(ROOT).all_series():
        added = "".join(line for patch in series.patches() for diff in patch.files for line in diff.signed("+"))
        package = series.pin.package
        assert set(re.findall(r"\w+\.forkq_kernels(?:\.\w+){,2}", added)) == {
            f"{package}.forkq_kernels.adapters.{package}"
        }
        foreign = "|".join({"forkq", "forkq_kernels", "kernels", *ENGINES} - {package})
        assert not re.findall(rf"(?m)^\s*(?:from|import) (?:{foreign})\b.*|{package}\.__version__", added)


def test_git_is_run_in_one_place_and_only_commands_know_the_command_line():
    sources = {
        path.relative_to(ROOT / "tools/forkq").as_posix(): path.read_text()
        for path in (ROOT / "tools/forkq").rglob("*.py")
    }
    assert [name for name, text in sources.items() if '["git"' in text] == ["base/git.py"]
    users = [name for name, text in sources.items() if re.search(r"import click|forkq\.commands", text)]
    assert all(name == "cli.py" or name.startswith("commands/") for name in users)


def test_help_loads_none_of_the_library():
    script = "import sys, forkq.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert tops(loaded).isdisjoint({"packaging", "rich", "unearth", "pygments", "git", "ty"})


@pytest.mark.parametrize("name", forkq.commands)
def test_every_command_shows_an_example(name):
    assert f"forkq {name}" in invoke(name, "--help").output.partition("Example:")[2]
