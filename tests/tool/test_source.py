"""Pins of an sdist and of a commit, built through upstream's own back end."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.tool.support import code, diff, git

SPEED = code("""
    #include <Python.h>
    static PyObject *answer(PyObject *self, PyObject *args) {
        return PyLong_FromLong(41);
    }
    static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, NULL}, {NULL}};
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_speed", NULL, -1, methods};
    PyMODINIT_FUNC PyInit__speed(void) { return PyModule_Create(&module); }
""")
SETUP = code("""
    from setuptools import Extension, setup
    setup(name="demo", version="1.0", package_dir={"": "src"}, packages=["demo"],
          ext_modules=[Extension("demo._speed", ["csrc/speed.c"])])
""")
PROJECT = {"setup.py": SETUP, "csrc/speed.c": SPEED, "src/demo/__init__.py": ""}
CAN_COMPILE = shutil.which("cc") and Path(sysconfig.get_path("include"), "Python.h").exists()
FROM_SOURCE = ("--from-source", "--no-build-isolation")


def repository(folder, files, tag="v1.0"):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    for command in (["init"], ["add", "-A"], ["commit", "-m", tag], ["tag", tag]):
        git(folder, *command)
    return folder


@pytest.mark.skipif(not CAN_COMPILE, reason="needs a C compiler and Python's headers")
@pytest.mark.parametrize("source", ["git", "sdist"])
def test_a_patched_extension(user, tmp_path, source):
    folder = repository(tmp_path / "upstream", PROJECT)
    if source == "git":
        user.run(
            "pin", "demo/1.0", "--git", folder.as_uri(), "--rev", git(folder, "rev-parse", "--short", "HEAD").strip()
        )
    else:
        user.wheels.mkdir()
        with tarfile.open(user.wheels / "demo-1.0.tar.gz", "w:gz") as archive:
            for path in PROJECT:
                archive.add(folder / path, f"demo-1.0/{path}")
        user.run("pin", "demo/1.0", "--sdist")
    patch = diff("csrc/speed.c", SPEED, SPEED.replace("41", "42")) + diff(
        "src/demo/__init__.py", "", "from demo._speed import answer\n"
    )
    user.run("import", "demo/1.0", "-", stdin=patch)
    assert "--from-source" in user.refused("wheels")
    wheel = user.build("1.0", *FROM_SOURCE)
    assert wheel.name.startswith("demo-1.0+forkq.1.h")
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", tmp_path / "site", wheel], check=True)
    script = "import demo, demo.forkq_kernels; print(demo.answer())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site") == b"42\n"


def test_a_commit_with_a_submodule_is_fetched_again_to_the_same_bytes_and_can_be_carried(user, tmp_path, monkeypatch):
    repository(tmp_path / "library", {"lib.h": "int x;\n"})
    folder = repository(tmp_path / "upstream", PROJECT, "v0.9")
    git(folder, "-c", "protocol.file.allow=always", "submodule", "add", "../library", "third_party/library")
    repository(folder, {})
    user.run("pin", "demo/1.0", "--git", folder, "--rev", "v1.0")
    user.change("p", "long x;\n", "int x;\n", "third_party/library/lib.h")
    repository(folder, {"README": "new\n"}, "v2.0")
    monkeypatch.setenv("FORKQ_CACHE", str(tmp_path / "empty"))
    user.run("refresh", "demo/1.0", "--to", "2.0")
    assert user.run("check") == "demo/1.0: ok\ndemo/2.0: ok\n"


def test_a_failing_build(user, tmp_path):
    user.run("pin", "demo/1.0", "--git", repository(tmp_path / "upstream", PROJECT), "--rev", "v1.0")
    user.change("p", SPEED + "not C\n", SPEED, "csrc/speed.c")
    assert "upstream's build of demo/1.0 failed" in user.refused("wheels", *FROM_SOURCE)


def test_a_wheel_pin_has_no_source(demo):
    assert "--sdist" in demo.refused("wheels", "--from-source")


def test_a_commit_whose_setup_py_asks_setuptools_scm_for_the_version(user, tmp_path):
    setup = "from setuptools import setup\nfrom setuptools_scm import get_version\nsetup(name='demo', version=get_version(), packages=['demo'])\n"
    folder = repository(tmp_path / "upstream", {"setup.py": setup, "demo/__init__.py": ""})
    user.run("pin", "demo/1.0", "--git", folder, "--rev", "v1.0")
    assert user.build("1.0", *FROM_SOURCE).name.startswith("demo-1.0+forkq.")
