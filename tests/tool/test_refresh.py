"""`refresh`, from the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tool.support import CORE, DEMO, HEADER, ROOT, git, make_wheel, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")
CLASHING = CORE.replace("*= 2", "*= 2.5")
RESOLVED = CORE.replace("*= 2", "*= 3.5")
START = ("refresh", "demo/1.0", "--to", "2.0")


def release(user, core, version="2.0", **more):
    return make_wheel(
        user.wheels, version, DEMO | {"demo/core.py": core} | {f"demo/{n}.py": t for n, t in more.items()}
    )


def statuses(report):
    return {patch["name"].removesuffix(".patch"): patch["status"] for patch in report["patches"]}


@pytest.fixture
def two(demo):
    demo.change("triple", TRIPLED)
    demo.change("extra", TRIPLED + "EXTRA = 1\n", TRIPLED)
    return demo


@pytest.fixture
def stopped(two):
    release(two, CLASHING)
    return Path(two.json(*START, status=3)["checkout"])


def test_a_carried_patch_changes_only_in_its_numbers(two):
    two.listing().write_text("# keep\ntriple.patch # this\nextra.patch\n")
    old = snapshot(two.root / "diffs/demo/1.0"), snapshot(two.root / "series/demo/1.0")
    release(two, "import os\n" + CORE)
    report = two.json("refresh", "demo/1.0", "--to", "latest")
    assert report["patches"][0]["files"][0].items() >= {"path": "demo/core.py", "status": "clean"}.items()
    assert two.patch("triple", "2.0").read_text() == two.patch("triple").read_text().replace("-7,7 +7,7", "-8,7 +8,7")
    assert two.listing("2.0").read_text() == two.listing().read_text()
    assert (snapshot(two.root / "diffs/demo/1.0"), snapshot(two.root / "series/demo/1.0")) == old
    assert two.run("check") == "demo/1.0: ok\ndemo/2.0: ok\n"
    assert "exists already" in two.refused(*START)
    assert "is the latest" in two.run("refresh", "demo", "--to", "latest")


def test_older_releases_and_private_builds(two, tmp_path):
    release(two, CORE.replace("log(total)", "emit = log(total)").replace("log(total)", "log(total)"), "0.9")
    assert statuses(two.json("refresh", "demo/1.0", "--to", "v0.9")) == {"triple": "resolved", "extra": "clean"}
    vendor = make_wheel(
        tmp_path / "private", "1.0+vendor", DEMO | {"demo/core.py": CORE.replace("in rows", "in list(rows)")}
    )
    assert statuses(two.json("refresh", "demo/1.0", "--to", "1.0+vendor", "--wheel", vendor))["triple"] == "merged"


def test_an_absorbed_patch_is_dropped_with_a_notice(two):
    release(two, TRIPLED)
    assert "triple.patch: dropped" in two.run(*START)
    assert two.listing("2.0").read_text() == "extra.patch\n"


def test_a_dry_run_goes_past_conflicts_and_writes_nothing(two):
    release(two, CLASHING)
    before = snapshot(two.root)
    assert statuses(two.json(*START, "--dry-run", status=3)) == {"triple": "conflict", "extra": "clean"}
    assert snapshot(two.root) == before


def test_a_conflict_stops_in_an_ordinary_checkout(two):
    release(two, CLASHING)
    output = two.run(*START, status=3)
    assert "in prefill: upstream changed it (+1 -1 lines)" in output
    assert "forkq refresh --continue" in output
    assert git(two.root / "checkouts/refresh", "status", "--porcelain") == "UU demo/core.py\n"
    assert not two.listing("2.0").exists()
    assert "in progress" in two.refused(*START)
    assert "conflict markers" in two.run("refresh", "--continue", status=3)


@pytest.mark.parametrize("git_commands", [[], [["add", "-A"]], [["add", "-A"], ["commit", "-m", "Resolve"]]])
def test_continue(two, stopped, git_commands):
    (stopped / "demo/core.py").write_text(RESOLVED)
    for command in git_commands:
        git(stopped, *command)
    assert statuses(two.json("refresh", "--continue")) == {"triple": "resolved", "extra": "clean"}
    assert two.result(version="2.0") == RESOLVED + "EXTRA = 1\n"
    assert two.patch("triple", "2.0").read_text().startswith(HEADER)
    assert not stopped.exists()
    assert "no refresh is in progress" in two.refused("refresh", "--continue")


def test_a_resolution_that_no_patch_can_hold_may_be_mended(two, stopped):
    (stopped / "demo/core.py").write_text(RESOLVED)
    (stopped / "demo/blob.bin").write_bytes(b"\0")
    assert "binary file" in two.run("refresh", "--continue", status=1)
    (stopped / "demo/blob.bin").unlink()
    two.run("refresh", "--continue")
    assert two.result(version="2.0") == RESOLVED + "EXTRA = 1\n"


def test_skip(two, stopped):
    assert "triple.patch: skipped" in two.run("refresh", "--skip")
    assert two.result(version="2.0") == CLASHING + "EXTRA = 1\n"


def test_abort(two, stopped):
    two.run("refresh", "--abort")
    assert not stopped.exists()
    assert [series["name"] for series in two.json("list")["series"]] == ["demo/1.0"]


def test_a_resolution_is_remembered_with_its_edits_to_other_files(two, stopped):
    (stopped / "demo/core.py").write_text(RESOLVED)
    (stopped / "demo/__init__.py").write_text("MOVED = 1\n")
    assert "triple.patch now also changes demo/__init__.py" in two.run("refresh", "--continue")
    release(two, "import os\n" + CLASHING, "3.0")
    assert "remembered" in two.run("refresh", "demo/1.0", "--to", "3.0")
    assert two.result(version="3.0") == "import os\n" + RESOLVED + "EXTRA = 1\n"
    assert two.result("demo/__init__.py", "3.0") == "MOVED = 1\n"
    assert "Forgot 1 resolution" in two.run("refresh", "--forget")
    two.run("refresh", "demo/1.0", "--to", "3.0", "--dry-run", status=3)


def test_one_stop_after_another(two):
    two.change("third", "y = 2\n", None, "demo/new.py")
    release(two, CLASHING + "EXTRA = 2\n")
    folder = Path(two.json(*START, status=3)["checkout"])
    (folder / "demo/core.py").write_text(RESOLVED + "EXTRA = 2\n")
    (folder / "notes.txt").write_text("mine\n")
    assert two.json("refresh", "--continue", status=3)["stopped_at"] == "extra.patch"
    assert git(folder, "log", "--format=%s").splitlines() == ["Change something", "demo/2.0, as pinned"]
    assert (folder / "notes.txt").exists()
    (folder / "demo/core.py").write_text(RESOLVED + "EXTRA = 2\n")
    assert statuses(two.json("refresh", "--continue")) == {"triple": "resolved", "extra": "upstream", "third": "clean"}


def test_a_proposal_is_taken_only_when_accepted(demo):
    demo.change("mine", CORE.replace("    log(t", "    print('mine')\n    rows.clear()\n    log(t"))
    release(demo, CORE.replace("    log(t", "    rows.sort()\n    log(t"))
    assert "+    rows.clear()" in demo.run(*START, status=3)
    assert "--accept" in demo.run("refresh", "--continue", status=3)
    demo.run("refresh", "--continue", "--accept")
    assert "rows.sort()\n    print('mine')\n    rows.clear()\n" in demo.result(version="2.0")


def test_a_conflict_says_where_the_code_went(two):
    rest, _, _ = CORE.partition("def prefill")
    release(two, rest + 'LIMIT = 16\nNAME = "demo"\nDEBUG = False\n', steps=CLASHING.replace("def log", "def log "))
    (problem,) = two.json(*START, "--dry-run", status=3)["patches"][0]["problems"]
    assert "upstream removed or renamed prefill; the code seems to have gone to demo/steps.py" in problem["message"]


@pytest.mark.parametrize(
    ("added", "util", "message"),
    [
        ("from demo.util import helper\n", "", "demo.util has no such name; helper is in demo.moved"),
        ("try:\n    from demo.util import helper\nexcept ImportError:\n    pass\n", "", "no such name"),
        ("from demo import util\nutil.helper(1)\n", "def helper(a, b): ...\n", "the argument `b` is missing"),
    ],
)
def test_a_clean_merge_can_be_broken(user, added, util, message):
    user.pin(files=DEMO | {"demo/util.py": "def helper(a): ...\n"}).change("p", CORE + added)
    release(user, CORE, util=util, moved="def helper(a): ...\n")
    report = user.json(*START, status=3)
    (patch,) = report["patches"]
    assert (patch["status"], patch["files"][0]["status"]) == ("broken", "broken")
    assert message in patch["problems"][0]["message"]
    assert statuses(user.json("refresh", "--continue", status=3)) == {"p": "broken"}
    Path(report["checkout"], "demo/core.py").write_text(CORE + "from demo.moved import helper\n")
    user.run("refresh", "--continue")
    assert user.result(version="2.0") == CORE + "from demo.moved import helper\n"


HELPERS = "def helper(a): ...\ndef stays(): ...\n"


@pytest.mark.parametrize(
    ("added", "mended"),
    [
        ("from demo.util import helper\n", "from demo.moved import helper\n"),
        ("from .util import helper as h, stays\n", "from .util import stays\nfrom demo.moved import helper as h\n"),
        ("def f():\n    from demo.gone import other\n", "def f():\n    from demo.moved import other\n"),
        ("from demo.old import tools\n", "from demo import tools\n"),
    ],
)
def test_an_import_of_what_moved_gets_a_proposal(user, added, mended):
    modules = {"util": HELPERS, "gone": "def other(): ...\n", "old/tools": "", "namesake": "def other(): ...\n"}
    user.pin(files=DEMO | {f"demo/{name}.py": text for name, text in modules.items()}).change("p", CORE + added)
    moved = "def helper(a): ...\ndef other(): ...\n"
    release(user, CORE, util="def stays(): ...\n", moved=moved, tools="", namesake=modules["namesake"])
    (file,) = user.json(*START, status=3)["patches"][0]["files"]
    assert file["status"] == "broken"
    assert f"+{mended.splitlines()[-1]}" in file["proposal"]
    assert statuses(user.json("refresh", "--continue", status=3)) == {"p": "broken"}
    user.run("refresh", "--accept")
    assert user.result(version="2.0") == CORE + mended


def test_an_import_that_upstream_dropped_gets_a_proposal(user):
    head, added = "from typing import Any, Optional\nfrom demo.util import helper\n", "X: Optional[int] = helper(1)\n"
    user.pin(files={"demo/__init__.py": "", "demo/util.py": HELPERS, "demo/core.py": head + CORE})
    user.change("p", head + CORE + added, head + CORE)
    release(user, "from typing import Any\n" + CORE, moved=HELPERS)
    assert "--accept" in user.run(*START, status=3)
    user.run("refresh", "--accept")
    assert user.result(version="2.0") == head.replace("util", "moved") + CORE + added


def test_no_import_is_proposed_from_one_of_several_new_homes(user):
    user.pin(files=DEMO | {"demo/util.py": HELPERS}).change("p", CORE + "from demo.util import helper\n")
    release(user, CORE, first=HELPERS, second=HELPERS)
    (file,) = user.json(*START, "--dry-run", status=3)["patches"][0]["files"]
    assert (file["status"], file["proposal"]) == ("broken", None)


def test_a_keyword_that_both_sides_added_far_apart_is_a_conflict(user):
    call = "dict(\n{}" + "".join(f"    k{i}={i},\n" for i in range(9)) + "{})\n"
    user.pin(files={"demo/core.py": call.format("", "")}).change(
        "p", call.format("    x=1,\n", ""), call.format("", "")
    )
    release(user, call.format("", "    x=2,\n"))
    assert "both sides give the same entry" in user.run(*START, "--dry-run", status=3)


def test_a_fault_that_the_old_series_had_is_only_a_warning(demo):
    demo.change("p", CORE + "import demo.absent\n")
    release(demo, CORE)
    (patch,) = demo.json(*START)["patches"]
    assert (patch["status"], [problem["warning"] for problem in patch["problems"]]) == ("clean", [True])


def test_single_patches_into_an_existing_series(two):
    release(two, "import os\n" + CORE)
    two.run(*START, "--patch", "extra")
    assert two.listing("2.0").read_text() == "extra.patch\n"
    two.change(
        "local", "import os\n" + CORE + "EXTRA = 1\nLOCAL = 1\n", "import os\n" + CORE + "EXTRA = 1\n", version="2.0"
    )
    two.change("extra", TRIPLED.replace("LIMIT", "MORE = 0\nLIMIT") + "EXTRA = 1\n", TRIPLED)
    two.listing().write_text("triple.patch\nextra.patch\n")
    two.run(*START, "--patch", "triple", "extra.patch")
    assert two.listing("2.0").read_text() == "extra.patch\nlocal.patch\ntriple.patch\n"
    assert (
        two.result(version="2.0")
        == "import os\n" + TRIPLED.replace("LIMIT", "MORE = 0\nLIMIT") + "EXTRA = 1\nLOCAL = 1\n"
    )
    assert "has no patch absent" in two.refused(*START, "--patch", "absent")


def test_renumbering_after_a_patch_is_dropped(demo):
    demo.change("first", "import os\n" + CORE)
    demo.change("second", "import os\n" + TRIPLED, "import os\n" + CORE)
    text = demo.patch("second").read_text()
    demo.listing().write_text("second.patch\n")
    demo.patch("first").unlink()
    assert "forkq refresh demo/1.0" in demo.refused("check")
    demo.run("refresh", "demo/1.0")
    assert demo.patch("second").read_text() == text.replace("-8,7 +8,7", "-7,7 +7,7")
    assert "right numbers already" in demo.run("refresh", "demo/1.0")


def test_renumbering_patches_that_are_each_others_context(demo):
    demo.change("a", CORE + "A = 1\n")
    demo.change("b", CORE + "A = 1\nB = 1\n", CORE + "A = 1\n")
    demo.change("c", CORE + "A = 1\nB = 2\n", CORE + "A = 1\nB = 1\n")
    demo.listing().write_text("c.patch\nb.patch\na.patch\n")
    assert "git rebase -i" in demo.refused("refresh", "demo/1.0")
    demo.listing().write_text("b.patch\nc.patch\n")
    demo.run("refresh", "demo/1.0")
    demo.patch("a").unlink()
    assert demo.result() == CORE + "B = 2\n"


def test_the_script_is_the_command(two):
    release(two, CLASHING)
    command = [sys.executable, ROOT / "tools/refresh.py", "demo/1.0", "--to", "2.0", "--dry-run"]
    assert subprocess.run(command, cwd=two.root).returncode == 3


@pytest.mark.parametrize(
    "words", [[], ["--continue", "--skip"], ["demo/1.0", "--patch", "x"], ["--abort", "--dry-run"]]
)
def test_usage(demo, words):
    assert "Usage:" in demo.run("refresh", *words, status=2)


def test_the_scheduled_dry_run(two, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for core, version, status in ((CORE, "2.0", 0), (CLASHING, "3.0", 3)):
        release(two, core, version)
        result = subprocess.run([ROOT / ".ci/dry-run"], cwd=two.root, capture_output=True, text=True)
        assert (result.returncode, f"Dry run to demo/{version}" in result.stdout) == (status, True)
