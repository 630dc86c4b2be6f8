"""`refresh` and `export` never lose what a person made."""

import json
import re
from pathlib import Path

import pytest

from forkq.patch.header import Header
from tests.tool.support import CORE, DEMO, diff, git, make_wheel

TRIPLED = CORE.replace("*= 2", "*= 3")
CLASHING = CORE.replace("*= 2", "*= 2.5")
RESOLVED = CORE.replace("*= 2", "*= 3.5")
START = ("refresh", "demo/1.0", "--to", "2.0")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def saved(user):
    return {path.name: path.read_text() for path in (user.root / ".forkq/saved").rglob("*") if path.is_file()}


@pytest.fixture
def stopped(demo):
    demo.add("triple", diff("demo/core.py", CORE, TRIPLED) + diff("demo/extra.py", None, "GUARD = True\n"))
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": CLASHING})
    return Path(demo.json(*START, status=3)["checkout"])


@pytest.fixture
def resolved(stopped):
    (stopped / "demo/core.py").write_text(RESOLVED)
    return stopped


def test_edits_survive_a_new_header(demo, resolved):
    edit(demo.patch("triple"), "Change something", "A better title")
    demo.run("refresh", "--continue")
    assert demo.result(version="2.0") == RESOLVED
    assert "A better title" in demo.patch("triple", "2.0").read_text()


def test_a_patch_that_changed_meanwhile_stops_again_with_the_edits(demo, resolved):
    edit(demo.patch("triple"), "GUARD = True", "GUARD = 1")
    assert "now has demo/extra.py: +GUARD = 1" in demo.run("refresh", "--continue", status=3)
    assert (resolved / "demo/core.py").read_text() == RESOLVED
    edit(resolved / "demo/extra.py", "True", "1")
    demo.run("refresh", "--continue")
    assert (demo.result(version="2.0"), demo.result("demo/extra.py", "2.0")) == (RESOLVED, "GUARD = 1\n")


def test_edits_made_after_a_failed_continue_count(demo, resolved):
    demo.listing().write_text("triple.patch\nabsent.patch\n")
    demo.run("refresh", "--continue", status=1)
    edit(resolved / "demo/core.py", "3.5", "4.5")
    demo.listing().write_text("triple.patch\n")
    demo.run("refresh", "--continue")
    assert "*= 4.5" in demo.result(version="2.0")


def test_the_resolution_of_a_patch_that_left_the_series_is_saved(demo, resolved):
    demo.listing().write_text("")
    assert "patches that are gone" in demo.run("refresh", "--continue")
    assert "+    total *= 3.5" in saved(demo)["triple.patch"]


@pytest.mark.parametrize("staged", [False, True])
def test_new_files_are_taken_or_saved(demo, resolved, staged):
    for name in ("demo/new.py", "notes.txt", "demo/hidden.json"):
        (resolved / name).write_text("1\n")
    (resolved / ".gitignore").write_text("*.json\n")
    if staged:
        git(resolved, "add", "-A")
    assert re.search(r"Saved .*demo/hidden.json, notes.txt", demo.run("refresh", "--continue"))
    assert demo.result("demo/new.py", "2.0") == "1\n"
    assert saved(demo) == {"notes.txt": "1\n", "hidden.json": "1\n", ".gitignore": "*.json\n"}


@pytest.mark.parametrize("flag", ["--skip", "--abort"])
def test_giving_up_saves_the_edits(demo, resolved, flag):
    assert "Saved your edits" in demo.run("refresh", flag)
    assert saved(demo) == {"core.py": RESOLVED}


@pytest.mark.parametrize("command", [["reset", "--hard"], ["checkout", "--force"]])
def test_a_reset_checkout_shows_the_conflict_again(demo, stopped, command):
    git(stopped, *command)
    assert "shown again" in demo.run("refresh", "--continue", status=3)
    assert git(stopped, "status", "--porcelain") == "UU demo/core.py\nA  demo/extra.py\n"
    assert "Forgot 0 resolutions" in demo.run("refresh", "--forget")


def test_a_file_that_the_resolution_loses_is_named(demo, stopped):
    git(stopped, "rm", "-qf", "demo/extra.py")
    (stopped / "demo/core.py").write_text(RESOLVED)
    assert "no longer changes demo/extra.py" in demo.run("refresh", "--continue")


@pytest.mark.parametrize("command", [["reset", "--hard"], ["checkout", "--force"]])
@pytest.mark.parametrize("path", ["demo/__init__.py", "demo/core.py"])
def test_hunks_lost_to_a_reset_stop_the_refresh_despite_other_edits(demo, stopped, command, path):
    git(stopped, *command)
    (stopped / path).write_text("# A note.\n" + (stopped / path).read_text())
    assert re.search(r"lost hunks of triple.patch.*demo/core.py.*extra.py", demo.run("refresh", "--continue", status=3))
    assert not (demo.root / "resolutions").exists()
    assert "no longer changes demo/extra.py" in demo.run("refresh", "--continue")


def test_a_committed_resolution_that_keeps_every_hunk_goes_on(demo, resolved):
    git(resolved, "commit", "-qam", "Resolve")
    demo.run("refresh", "--continue")
    assert demo.result(version="2.0") == RESOLVED


def test_a_checkout_moved_below_the_earlier_patches_is_refused(demo):
    demo.change("first", "x = 1\n", None, "demo/first.py")
    demo.change("triple", TRIPLED)
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": CLASHING})
    git(demo.json(*START, status=3)["checkout"], "reset", "--hard", "upstream")
    assert "lacks the patches before triple.patch" in demo.run("refresh", "--continue", status=3)


def test_a_patch_resolved_to_nothing_is_reported_as_dropped(demo, stopped):
    (stopped / "demo/core.py").write_text(CLASHING)
    (stopped / "demo/extra.py").unlink()
    assert "dropped, the resolution leaves nothing" in demo.run("refresh", "--continue")
    make_wheel(demo.wheels, "3.0", DEMO | {"demo/core.py": CLASHING})
    assert "dropped, the resolution leaves nothing" in demo.run("refresh", "demo/1.0", "--to", "3.0")


def test_every_file_that_a_remembered_resolution_rewrites_is_reported(demo, resolved):
    (resolved / "demo/extra.py").write_text("GUARD = False\n")
    (resolved / "demo/__init__.py").write_text("MOVED = 1\n")
    demo.run("refresh", "--continue")
    make_wheel(demo.wheels, "3.0", DEMO | {"demo/core.py": CLASHING})
    (patch,) = demo.json("refresh", "demo/1.0", "--to", "3.0")["patches"]
    remembered = {file["path"] for file in patch["files"] if "remembered" in file["rules"][-1]}
    assert remembered == {"demo/core.py", "demo/extra.py", "demo/__init__.py"}


def test_a_refresh_stored_in_format_1_goes_on(demo):
    demo.change("triple", TRIPLED)
    demo.change("extra", TRIPLED + "EXTRA = 1\n", TRIPLED)
    make_wheel(demo.wheels, "2.0", DEMO | {"demo/core.py": CLASHING + "EXTRA = 2\n"})
    core = Path(demo.json(*START, status=3)["checkout"], "demo/core.py")
    core.write_text(RESOLVED + "EXTRA = 2\n")
    demo.run("refresh", "--continue", status=3)
    demo.run("refresh", "--forget")
    path = demo.root / ".forkq/refresh.json"
    state = json.loads(path.read_text())
    del state["stop"]["lines"]
    resolved = {entry["digest"]: [entry["before"], entry["after"]] for entry in state["resolved"]}
    path.write_text(json.dumps(state | {"format": 1, "resolved": resolved}))
    core.write_text(RESOLVED + "EXTRA = 3\n")
    demo.run("refresh", "--continue")
    assert demo.result(version="2.0") == RESOLVED + "EXTRA = 3\n"


def test_carrying_one_patch_names_the_lines_that_it_replaces(demo):
    demo.change("tile", CORE + "TILE = 64\n")
    make_wheel(demo.wheels, "2.0")
    demo.run(*START)
    assert "replaces" not in demo.run(*START, "--patch", "tile")
    edit(demo.patch("tile", "2.0"), "64", "32")
    assert "demo/core.py: +TILE = 32" in demo.run(*START, "--patch", "tile", "--dry-run")
    assert "demo/core.py: +TILE = 32" in demo.run(*START, "--patch", "tile")
    assert "+TILE = 32" in saved(demo)["tile.patch"]


@pytest.mark.parametrize(
    "command",
    [
        ["checkout", "upstream"],
        ["checkout", "HEAD~1"],
        ["reset", "--hard", "upstream"],
        ["switch", "-c", "x", "upstream"],
    ],
)
def test_export_deletes_patches_from_a_moved_checkout_only_by_force(demo, command):
    demo.change("first", "x = 1\n", None, "demo/first.py")
    demo.change("triple", TRIPLED)
    git(demo.checkout(), *command)
    assert "--force" in demo.run("export", "demo/1.0", status=1)
    assert demo.patch("triple").exists()
    assert "removed    triple.patch" in demo.run("export", "demo/1.0", "--force")


@pytest.mark.parametrize("commit", [["-m", "More"], ["--amend", "--no-edit"]])
def test_export_from_a_branch(demo, commit):
    demo.change("triple", TRIPLED)
    folder = demo.checkout()
    git(folder, "switch", "-c", "feature")
    (folder / "demo/core.py").write_text(RESOLVED)
    git(folder, "commit", "-a", *commit)
    demo.run("export", "demo/1.0")
    demo.checkout()
    git(folder, "switch", "main")
    assert (demo.checkout() / "demo/core.py").read_text() == RESOLVED


def test_a_file_that_becomes_a_folder_and_back(user):
    user.pin(files=DEMO | {"demo/data": "x\n"})
    user.add("folder", diff("demo/data", "x\n", None) + diff("demo/data/a.txt", None, "other\n"))
    assert (user.checkout() / "demo/data/a.txt").read_text() == "other\n"
    user.change("triple", TRIPLED)
    assert git(user.checkout(), "status", "--porcelain") == ""
    user.listing().write_text("")
    assert (user.checkout() / "demo/data").read_text() == "x\n"


def test_a_patch_name_that_is_too_long_is_refused(demo):
    folder = demo.checkout()
    (folder / "demo/core.py").write_text(TRIPLED)
    git(folder, "commit", "-am", f"Triple\n\nPatch-Name: {'é' * 125}.patch")
    assert "over 200 bytes" in demo.run("export", "demo/1.0", status=1)
    assert demo.listing().read_text() == ""


@pytest.mark.parametrize(
    "body",
    [
        "From: 2 tokens a step\nto 3 tokens a step.",
        "From: 2 tokens\nTo: 3 tokens",
        "A user wrote:\nFrom: Bob <bob@example.com>",
        "Author: of the paper, Bob,\nsays so.",
        "Date: parsing is\nwrong.",
    ],
)
def test_prose_that_looks_like_a_field_stays_prose(body):
    header = Header.from_message(f"Three\n\n{body}\n\nForwarded: no", "Ada <ada@example.com>")
    assert header == Header("Three", body, "Ada <ada@example.com>", (("Forwarded", "no"),))
    assert Header.parse(str(header)) == header
