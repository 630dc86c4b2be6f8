"""`apply`, `status` and `revert`."""

import os
import py_compile
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.tool.support import CORE, DEMO, command_line, make_wheel, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")


@pytest.fixture
def patched(demo):
    demo.change("triple", TRIPLED)
    demo.change("new", "x = 1\n", None, "demo/sub/new.py")
    return demo


def state(user, *target, status=0):
    (found,) = user.json("status", *target, status=status)["installations"]
    return found["state"], {entry["path"]: entry["status"] for entry in found["drift"]}


def unpack(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_from_install_to_uninstall(patched, tmp_path, installer):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")

    def install(*words):
        uv = ["uv", "pip", *words, "--python", python, "--offline", "--cache-dir", tmp_path / "uv"]
        pip = ["pip", "--python", python, *words, *["--yes"] * (words[0] == "uninstall")]
        subprocess.run([sys.executable, "-m", *(uv if installer == "uv" else pip)], check=True)

    def total():
        script = "import demo.core; demo.core.prefill([1])"
        return subprocess.check_output([python, "-E", "-c", script], text=True).strip()

    empty = snapshot(site)
    install("install", make_wheel(patched.wheels))
    assert total() == "2"
    stock, uv_cache = snapshot(site), snapshot(tmp_path / "uv")
    assert state(patched, "--python", python) == ("stock", {})
    patched.run("apply", "--python", python)
    assert total() == "3"
    assert state(patched, "--python", python) == ("patched", {})
    assert snapshot(tmp_path / "uv") == uv_cache
    patched.run("revert", "--python", python)
    assert snapshot(site) == stock
    patched.run("apply", "--python", python)
    subprocess.run([python, "-E", "-c", "import demo.forkq_kernels, demo.sub.new, demo.core"], check=True)
    install("uninstall", "demo")
    assert snapshot(site) == empty


def test_it_needs_no_git_network_cache_or_wheel(patched, site, tmp_path):
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(patched.wheels)
    subprocess.run(command_line("-C", patched.root, "apply", "--site", site), env=os.environ | {"PATH": ""}, check=True)
    assert (site / "demo/core.py").read_text() == TRIPLED


def test_again_is_a_no_op_and_a_changed_series_upgrades(patched, site):
    stock = snapshot(site)
    patched.run("apply", "--site", site)
    inode = (site / "demo/core.py").stat().st_ino
    assert "Already applied" in patched.run("apply", "--site", site)
    assert (site / "demo/core.py").stat().st_ino == inode
    patched.listing().write_text("")
    shutil.rmtree(patched.patch("x").parent)
    patched.change("other", "y = 1\n", "", "demo/__init__.py")
    assert patched.json("status", "--site", site)["installations"][0]["current"] is False
    assert "Upgraded" in patched.run("apply", "--site", site)
    assert (site / "demo/core.py").read_text() == CORE
    assert not (site / "demo/sub").exists()
    assert state(patched, "--site", site) == ("patched", {})
    patched.run("revert", "--site", site)
    assert snapshot(site) == stock
    assert "nothing to revert" in patched.run("revert", "--site", site)


def test_bytecode_that_python_would_not_check_is_removed(patched, site):
    py_compile.compile(site / "demo/core.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    patched.run("apply", "--site", site)
    assert not list(site.rglob("core.*.pyc"))


def test_files_that_are_links_into_a_cache_are_replaced_not_followed(patched, site, tmp_path):
    (site / "demo/core.py").rename(tmp_path / "cached.py")
    (site / "demo/core.py").symlink_to(tmp_path / "cached.py")
    patched.run("apply", "--site", site)
    assert ((site / "demo/core.py").read_text(), (tmp_path / "cached.py").read_text()) == (TRIPLED, CORE)


def test_overrides_reach_the_installed_metadata(user, site):
    user.pin("1.0", DEMO, "--override", "torch==2.13.0").run("apply", "--site", site)
    assert "Requires-Dist: torch==2.13.0\n" in (site / "demo-1.0.dist-info/METADATA").read_text()
    assert state(user, "--site", site) == ("patched", {})


@pytest.mark.parametrize("version", ["1.0", "1.0+vendor"])
def test_a_vendor_build_is_refused_only_if_a_touched_file_differs(patched, tmp_path, version):
    differing = unpack(
        make_wheel(tmp_path / "a", version, DEMO | {"demo/core.py": CORE + "# theirs\n"}), tmp_path / "a/site"
    )
    before = snapshot(differing)
    output = patched.run("apply", "--site", differing, status=1)
    assert "demo/core.py" in output
    assert "forkq refresh demo/1.0 --site" in output
    assert snapshot(differing) == before
    patched.run(
        "apply", "--site", unpack(make_wheel(tmp_path / "b", version, DEMO | {"demo/x.py": ""}), tmp_path / "b/site")
    )


def test_the_series_follows_the_installed_version(patched, site, tmp_path):
    assert patched.pin("2.0").json("apply", "--site", site)["installations"][0]["series"] == "demo/1.0"
    assert "does not fit demo/2.0" in patched.run("apply", "demo/2.0", "--site", site, status=1)
    newer = unpack(make_wheel(tmp_path / "a", "3.0"), tmp_path / "a/site")
    assert "forkq refresh demo/2.0 --to 3.0" in patched.run("apply", "--site", newer, status=1)


def test_nothing_is_written_unless_everything_applies(patched, site):
    patched.change("bad", "y = nowhere\n", "", "demo/__init__.py")
    before = snapshot(site)
    assert "undefined name" in patched.run("apply", "--site", site, status=1)
    assert snapshot(site) == before


@pytest.mark.parametrize("via", ["apply", "wheel"])
def test_drift(patched, site, tmp_path, via):
    if via == "wheel":
        site = unpack(patched.build(), tmp_path / "from-wheel")
        assert "no originals" in patched.run("revert", "--site", site, status=1)
    patched.run("apply", "--site", site)
    assert state(patched, "--site", site) == ("patched", {})
    (site / "demo/core.py").write_text(CORE.replace("*= 2", "*= 4"))
    (site / "demo/__init__.py").write_text("edited = True\n")
    (site / "demo/sub/new.py").unlink()
    (site / "demo/forkq_kernels/extra.py").write_text("")
    assert state(patched, "--site", site, status=1)[1] == {
        "demo/__init__.py": "modified",
        "demo/core.py": "modified",
        "demo/forkq_kernels/extra.py": "added",
        "demo/sub/new.py": "missing",
    }


@pytest.mark.parametrize(("command", "result"), [("apply", TRIPLED), ("revert", CORE)])
def test_an_edit_on_top_is_lost_only_by_force(patched, site, command, result):
    patched.run("apply", "--site", site)
    (site / "demo/core.py").write_text("mine = 1\n")
    assert "--site" in patched.run(command, "--site", site, status=1)
    assert (site / "demo/core.py").read_text() == "mine = 1\n"
    patched.run(command, "--site", site, "--force")
    assert (site / "demo/core.py").read_text() == result


def test_an_imported_edit_no_longer_stops_apply_but_a_later_one_does(patched, site):
    patched.run("apply", "--site", site)
    core, mine = site / "demo/core.py", TRIPLED + "mine = 1\n"
    core.write_text(mine)
    patched.run("import", "demo/1.0", "--site", site, "--name", "mine")
    core.write_text(mine + "later = 2\n")
    assert "has drifted" in patched.run("apply", "--site", site, status=1)
    core.write_text(mine)
    patched.run("apply", "--site", site)
    assert (core.read_text(), state(patched, "--site", site)) == (mine, ("patched", {}))
    patched.run("revert", "--site", site)
    assert core.read_text() == CORE


def test_status_looks_at_the_copy_that_python_would_import(patched, site, tmp_path, monkeypatch):
    patched.run("apply", "--site", site)
    shutil.copytree(site / "demo", tmp_path / "shadow/demo")
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert state(patched) == ("patched", {})
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'shadow'}:{site}")
    assert state(patched, status=1) == ("unknown", {})


def test_an_editable_install(patched, site, tmp_path, monkeypatch):
    (tmp_path / "clone").mkdir()
    (site / "demo").rename(tmp_path / "clone/demo")
    (site / "demo-1.0.dist-info/direct_url.json").write_text('{"dir_info": {"editable": true}}')
    (site / "demo-1.0.dist-info/RECORD").write_text("demo-1.0.dist-info/RECORD,,\n")
    monkeypatch.setenv("PYTHONPATH", f"{site}:{tmp_path / 'clone'}")
    before = snapshot(site), snapshot(tmp_path / "clone")
    patched.run("apply")
    assert (tmp_path / "clone/demo/core.py").read_text() == TRIPLED
    assert "clone" not in (site / "demo-1.0.dist-info/RECORD").read_text()
    assert state(patched) == ("patched", {})
    patched.run("revert")
    assert (snapshot(site), snapshot(tmp_path / "clone")) == before


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (["--python", "/no/python"], "cannot run"),
        (["--python", "true"], "did not answer"),
        (["--site", "."], "found no demo"),
    ],
)
def test_a_wrong_target(patched, target, cause):
    assert cause in patched.run("apply", *target, status=1)
