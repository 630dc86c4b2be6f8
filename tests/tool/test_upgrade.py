"""What forkq 0.1.0 made keeps working. tests/release has the same for its shipped queue."""

import shutil
import zipfile

import pytest

from tests.released import Released
from tests.tool.support import CORE, DEMO, HEADER, diff, git, make_wheel, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")
EXTRA = "from demo.forkq_kernels import maths\n"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


@pytest.fixture
def old(released, user):
    """Runs forkq 0.1.0 on the user's queue, which it has made."""

    def run(*arguments, status=0):
        return released.run("-C", user.root, *arguments, status=status)

    shutil.rmtree(user.root)
    run("init")
    run("pin", "demo/1.0", "--wheel", make_wheel(user.wheels))
    user.kernel("maths.py", "FACTOR = 3\n")
    triple = user.write(
        "triple.patch", HEADER.replace("Change something", "Triple") + diff("demo/core.py", CORE, TRIPLED)
    )
    extra = user.write("extra.patch", HEADER.replace("Change something", "Extra") + diff("demo/__init__.py", "", EXTRA))
    run("import", "demo/1.0", triple, extra)
    return run


def state(user, site):
    (found,) = user.json("status", "--site", site)["installations"]
    return found["state"], found["via"], found["current"]


def test_its_queue_wheel_and_installation(old, user, site, tmp_path):
    stock = snapshot(site)
    old("wheels", "--out", tmp_path / "old")
    old("apply", "--site", site)
    (wheel,) = (tmp_path / "old").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    assert user.run("check") == "demo/1.0: ok\n"
    assert user.build().name == wheel.name
    assert user.result() == TRIPLED
    assert state(user, tmp_path / "installed") == ("patched", "wheel", True)
    assert state(user, site) == ("patched", "apply", True)
    user.run("revert", "--site", site)
    assert snapshot(site) == stock


def test_its_checkout_exports_and_updates(old, user):
    old("checkout", "demo/1.0")
    folder = user.root / "checkouts/demo/1.0"
    (folder / "demo/core.py").write_text(TRIPLED + "MORE = 1\n")
    git(folder, "commit", "-am", "More")
    before = snapshot(user.root / "diffs")
    user.run("export", "demo/1.0")
    assert snapshot(user.root / "diffs").items() > before.items()
    assert user.result() == TRIPLED + "MORE = 1\n"
    user.change("new", "NEW = 1\n", None, "demo/new.py")
    assert (user.checkout() / "demo/new.py").read_text() == "NEW = 1\n"


def test_its_stopped_refresh_continues_and_its_resolutions_are_remembered(old, user):
    clashing = {"demo/core.py": CORE.replace("*= 2", "*= 2.5"), "demo/__init__.py": "def (\n"}
    resolved = CORE.replace("*= 2", "*= 3.5")
    make_wheel(user.wheels, "2.0", DEMO | clashing)
    make_wheel(user.wheels, "3.0", DEMO | {"demo/core.py": "import os\n" + clashing["demo/core.py"]})
    folder = user.root / "checkouts/refresh"
    old("refresh", "demo/1.0", "--to", "2.0", status=3)
    (folder / "demo/core.py").write_text(resolved)
    assert "Stopped at extra.patch" in old("refresh", "--continue", status=3)
    (folder / "demo/__init__.py").write_text(EXTRA + "BY_HAND = 1\n")
    user.run("refresh", "--continue")
    assert user.result(version="2.0") == resolved
    assert user.result("demo/__init__.py", "2.0") == EXTRA + "BY_HAND = 1\n"
    assert "remembered" in user.run("refresh", "demo/1.0", "--to", "3.0")
    assert user.result(version="3.0") == "import os\n" + resolved


def test_its_resolution_of_a_conflict_that_is_marked_more_narrowly_now(old, user):
    base, patched, new, resolved = (f"X = {x}\nY = {y}\n" for x, y in ((1, 1), (2, 2), (3, 1), (4, 2)))
    for version, text in (("5.0", base), ("6.0", new), ("7.0", new)):
        make_wheel(user.wheels, version, {"demo/core.py": text})
    old("pin", "demo/5.0")
    user.change("p", patched, base, version="5.0")
    old("refresh", "demo/5.0", "--to", "6.0", status=3)
    (user.root / "checkouts/refresh/demo/core.py").write_text(resolved)
    old("refresh", "--continue")
    assert "remembered" in user.run("refresh", "demo/5.0", "--to", "7.0")
    assert user.result(version="7.0") == resolved
