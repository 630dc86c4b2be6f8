"""`apply --merge`, and an installation as upstream."""

import shutil

import pytest

from tests.tool.support import snapshot
from tests.tool.test_backports import CLASHING, MAIN, OLD, PATH, files, fixed
from tests.tool.test_install_kinds import installed, state

NIGHTLY = "1.1.dev12+gabc1234"


@pytest.fixture(params=["cached", "not cached"])
def patched(request, user, tmp_path, monkeypatch):
    user.pin("1.0", files(OLD) | {"demo/util.py": "ONE = 1\n"})
    user.change("fix", fixed(OLD), OLD)
    if request.param == "not cached":
        shutil.rmtree(tmp_path / "cache")
        shutil.rmtree(user.wheels)
    monkeypatch.setenv("PATH", "")
    return user


@pytest.mark.parametrize("version", [NIGHTLY, "1.0", "0.9"])
def test_it_merges_onto_any_version_and_can_be_reverted(patched, tmp_path, version):
    site = installed(tmp_path, version, files(MAIN))
    before = snapshot(site)
    assert "--merge" in patched.run("apply", "--site", site, status=1)
    assert "Would apply" in patched.run("apply", "--merge", "--dry-run", "--site", site)
    assert snapshot(site) == before
    patched.run("apply", "--merge", "--site", site)
    assert (site / PATH).read_text() == fixed(MAIN)
    assert "Already applied" in patched.run("apply", "--merge", "--site", site)
    status = patched.json("status", "--site", site)["installations"][0]
    assert (status["state"], status["current"]) == ("patched", True)
    patched.run("revert", "--site", site)
    assert snapshot(site) == before


@pytest.mark.parametrize("fault", ["conflict", "broken"])
def test_it_changes_nothing_unless_every_patch_passes(patched, tmp_path, fault):
    patched.change("new", "from demo.util import ONE\n\nTWO = ONE + 1\n", None, "demo/new.py")
    release = files(CLASHING) | {"demo/util.py": "ONE = 1\n"} if fault == "conflict" else files(MAIN)
    site = installed(tmp_path, NIGHTLY, release)
    before = snapshot(site)
    assert f"forkq refresh demo/1.0 --site {site}" in patched.run("apply", "--merge", "--site", site, status=3)
    assert snapshot(site) == before


@pytest.mark.parametrize(
    ("source", "status"), [("LIMITS = (1, 2)", 0), ("from demo.util import LIMITS", 3)], ids=["its own", "the engine's"]
)
def test_without_the_cache_a_doubt_about_a_kernel_stops_only_if_it_uses_the_engine(user, tmp_path, source, status):
    user.pin("1.0", files(OLD) | {"demo/util.py": "LIMITS = (1, 2, 3)\n"})
    (user.root / "kernels").mkdir(exist_ok=True)
    (user.root / "kernels/tiles.py").write_text(f"{source}\n\n\ndef last():\n    return LIMITS[2]\n")
    user.change("new", "from demo.forkq_kernels.tiles import last\n\nLAST = last\n", None, "demo/new.py")
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(user.wheels)
    site = installed(tmp_path, NIGHTLY, files(MAIN) | {"demo/util.py": "LIMITS = (1, 2)\n"})
    output = user.run("apply", "--merge", "--site", site, status=status)
    assert ("Index 2 is out of bounds" in output) == bool(status)


def test_the_nearest_series_is_the_one_with_the_most_files_in_common(user, tmp_path):
    user.pin("1.0", files(OLD)).pin("2.0", files(MAIN))
    site = installed(tmp_path, "0.1.dev1", files(MAIN) | {"demo/later.py": "x = 1\n"})
    assert "Applied: demo/2.0" in user.run("apply", "--merge", "--site", site)


@pytest.mark.parametrize(("version", "name"), [(NIGHTLY, NIGHTLY), ("1.0", "1.0+site")])
def test_refresh_resolves_a_conflict_once(user, tmp_path, version, name):
    user.pin("1.0", files(OLD)).change("fix", fixed(OLD), OLD)
    site = installed(tmp_path, version, files(CLASHING))
    user.run("refresh", "demo/1.0", "--site", site, status=3)
    (user.root / "checkouts/refresh" / PATH).write_text(fixed(OLD))
    user.run("refresh", "--continue")
    assert user.result(version=name) == fixed(OLD)
    shutil.rmtree(tmp_path / "cache")
    assert f"Applied: demo/{name} " in user.run("apply", "--site", site)
    assert (site / PATH).read_text() == fixed(OLD)


def test_pinning_a_patched_installation_takes_its_stock_files(user, tmp_path):
    site = installed(tmp_path, NIGHTLY, files(OLD))
    assert f"Name the series demo/{NIGHTLY}" in user.refused("pin", "demo/1.0", "--site", site)
    pin = user.json("pin", "demo", "--site", site)["pin"]
    user.change("fix", fixed(OLD), OLD, version=NIGHTLY)
    user.run("apply", "--site", site)
    shutil.rmtree(tmp_path / "cache")
    assert "was pinned from an installation" in user.run("check", status=1)
    assert user.json("pin", f"demo/{NIGHTLY}", "--site", site)["pin"] == pin
    user.run("check")
    assert state(user, "--site", site) == "patched"
