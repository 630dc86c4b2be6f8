"""`apply` and `wheels` with builds that are not the official release, installed in the usual way."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.tool.support import CORE, DEMO, make_wheel, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")
VENDOR = DEMO | {"demo/core.py": CORE + "VENDOR = 1\n"}


@pytest.fixture
def patched(demo):
    demo.change("triple", TRIPLED)
    return demo


def installed(folder, *arguments, **options):
    with zipfile.ZipFile(make_wheel(folder / "built", *arguments, **options)) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def state(user, *arguments, **options):
    return user.json("status", *arguments, **options)["installations"][0]["state"]


@pytest.mark.parametrize("version", ["0.0.0", "0.1.dev1+g1234567"])
def test_an_untagged_build_is_known_by_its_files(patched, tmp_path, version):
    patched.pin("2.0", VENDOR)
    site = installed(tmp_path, version, DEMO | {"demo/_version.py": "version = '?'\n"})
    assert "Applied: demo/1.0" in patched.run("apply", "--site", site)
    assert "Already applied: demo/1.0" in patched.run("apply", "--site", site)


def test_an_untagged_build_with_other_files_needs_the_series_named(patched, tmp_path):
    site = installed(tmp_path, "1.1.dev3", DEMO | {"demo/later.py": "x = 1\n"})
    assert "`forkq apply demo/1.0`" in patched.run("apply", "--site", site, status=1)
    patched.run("apply", "demo/1.0", "--site", site)
    differing = installed(tmp_path / "other", "1.1.dev3", VENDOR)
    assert "differs from the pinned file" in patched.run("apply", "demo/1.0", "--site", differing, status=1)


def test_a_vendor_build_that_keeps_upstreams_version(patched, site, tmp_path):
    vendor = installed(tmp_path, "1.0", VENDOR)
    assert "refresh demo/1.0 --site" in patched.run("apply", "--site", vendor, status=1)
    patched.run("refresh", "demo/1.0", "--to", "1.0+vendor", "--wheel", *(tmp_path / "built").iterdir())
    assert "Applied: demo/1.0+vendor " in patched.run("apply", "--site", vendor)
    assert "Already applied: demo/1.0+vendor " in patched.run("apply", "--site", vendor)
    assert "Applied: demo/1.0 " in patched.run("apply", "--site", site)
    assert patched.build("1.0+vendor").name.startswith("demo-1.0+vendor.forkq.")


def test_a_renamed_distribution(patched, tmp_path):
    installed(tmp_path, "7.0", {"demo/plugin.py": ""}, name="demo_plugin")
    site = installed(tmp_path, name="demo_cpu")
    before = snapshot(site)
    patched.run("apply", "--site", site)
    assert state(patched, "--site", site) == "patched"
    patched.run("revert", "--site", site)
    assert snapshot(site) == before


def test_every_pinned_platform(user, tmp_path):
    builds = {"x86_64": DEMO, "aarch64": VENDOR}
    sites = [installed(tmp_path / name, "1.0", builds[name], tag=f"py3-none-linux_{name}") for name in builds]
    user.run("pin", "demo/1.0", *(f"--wheel={wheel}" for wheel in tmp_path.glob("*/built/*.whl")))
    user.change("triple", TRIPLED)
    for site in sites:
        user.run("apply", "--site", site)
        assert (site / "demo/core.py").read_text().startswith(TRIPLED)


def test_setup_py_develop(patched, site, monkeypatch):
    (site / "demo.egg-info").mkdir()
    (site / "demo-1.0.dist-info/METADATA").rename(site / "demo.egg-info/PKG-INFO")
    shutil.rmtree(site / "demo-1.0.dist-info")
    monkeypatch.setenv("PYTHONPATH", str(site))
    before = snapshot(site)
    patched.run("apply")
    assert (state(patched), (site / "demo/core.py").read_text()) == ("patched", TRIPLED)
    patched.run("revert")
    assert snapshot(site) == before


@pytest.fixture
def reinstalled(patched, site, tmp_path, monkeypatch):
    """The clone of an editable install that was patched, and then installed again."""
    clone, info = tmp_path / "clone", site / "demo-1.0.dist-info"
    clone.mkdir()
    (site / "demo").rename(clone / "demo")
    (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    (info / "RECORD").write_text("demo-1.0.dist-info/RECORD,,\n")
    monkeypatch.setenv("PYTHONPATH", f"{site}:{clone}")
    shutil.copytree(info, tmp_path / "info")
    patched.run("apply")
    shutil.rmtree(info)
    (tmp_path / "info").rename(info)
    return clone


@pytest.mark.parametrize("commands", [["revert"], ["apply", "revert"]])
def test_an_editable_reinstall_is_still_patched(patched, reinstalled, commands):
    assert state(patched) == "patched"
    for command in commands:
        patched.run(command)
    assert state(patched) == "stock"
    assert {path.name for path in reinstalled.rglob("*")} == {"demo", "__init__.py", "core.py"}
    assert (reinstalled / "demo/core.py").read_text() == CORE


def test_a_file_that_changed_before_the_reinstall_is_not_reverted(patched, reinstalled):
    (reinstalled / "demo/core.py").write_text("PULLED = 1\n")
    assert state(patched, status=1) == "drift"
    patched.run("revert")
    assert (reinstalled / "demo/core.py").read_text() == "PULLED = 1\n"


def test_patched_files_whose_records_are_lost_are_not_stock(patched, reinstalled):
    shutil.rmtree(reinstalled / ".forkq-applied")
    assert state(patched, status=1) == "drift"


def test_dry_run_and_require_patched(patched, site):
    before = snapshot(site)
    assert "Would apply: demo/1.0 (1 patch)" in (output := patched.run("apply", "--site", site, "--dry-run"))
    assert "  demo/core.py\n" in output
    assert snapshot(site) == before
    assert "not patched" in patched.run("status", "--site", site, "--require-patched", status=1)
    patched.run("apply", "--site", site)
    patched.run("status", "--site", site, "--require-patched")


def test_a_kept_version_satisfies_an_exact_pin_and_wins_over_upstreams(user, tmp_path):
    user.pin("1.0+cpu").change("triple", TRIPLED, version="1.0+cpu")
    labelled, wheel = user.build("1.0+cpu"), user.build("1.0+cpu", "--keep-version")
    assert not labelled.exists()
    options = ["--target", tmp_path / "site", "-f", user.wheels, "-f", wheel.parent, "demo==1.0+cpu"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
    assert state(user, "--site", tmp_path / "site") == "patched"
    assert "built by forkq" in user.refused("pin", "demo/1.0+cpu", "--wheel", wheel, "--replace")


def test_a_local_label_found_only_in_metadata_is_kept(user):
    wheel = make_wheel(user.wheels, "1.0+cpu")
    user.run("pin", "demo/1.0", "--wheel", wheel.rename(wheel.with_name("demo-1.0-py3-none-any.whl")))
    assert user.build().name.startswith("demo-1.0+cpu.forkq.")
    assert user.build("1.0", "--keep-version").name.startswith("demo-1.0+cpu-")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_wheel_that_lists_a_file_twice(user):
    with zipfile.ZipFile(make_wheel(user.wheels), "a") as wheel:
        wheel.writestr("demo/core.py", CORE)
    user.run("pin", "demo/1.0")
    with zipfile.ZipFile(user.build()) as built:
        assert built.namelist().count("demo/core.py") == 1
    with zipfile.ZipFile(make_wheel(user.wheels, "2.0"), "a") as wheel:
        wheel.writestr("demo/core.py", TRIPLED)
    assert "twice, with different contents" in user.refused("pin", "demo/2.0")
