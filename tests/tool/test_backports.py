"""`import --3way`: diffs that were made against another commit."""

import shutil

import pytest

from tests.tool.support import code, diff, make_wheel
from tests.tool.test_import_git import history, output

PATH = "demo/core.py"
OLD = code("""
    def schedule(requests, budget):
        waiting = sorted(requests)
        limit = budget
        chosen = waiting[:limit]
        total = sum(chosen)
        rest = waiting[limit:]
        return total, rest


    def report(total):
        return str(total)
""")
MAIN = OLD.replace("sorted(requests)", "sorted(set(requests))")
CLASHING = OLD.replace("sum(chosen)", "max(chosen)")


def fixed(text):
    return text.replace("total = sum(chosen)", "total = sum(chosen) + 1")


def files(text):
    return {"demo/__init__.py": "", PATH: text}


@pytest.fixture
def fix(user):
    return user.write("fix.patch", diff(PATH, MAIN, fixed(MAIN)))


def test_the_base_is_rebuilt_from_the_hunks_and_refresh_retires_the_backport(user, fix):
    user.pin("1.0", files(OLD.replace("limit = budget", "limit = int(budget)")))
    assert "add --3way" in user.refused("import", "demo/1.0", fix)
    assert "rebuilt the base of demo/core.py" in user.run("import", "demo/1.0", fix, "--3way")
    assert user.result() == fixed(OLD.replace("limit = budget", "limit = int(budget)"))
    make_wheel(user.wheels, "2.0", files(fixed(MAIN)))
    assert "dropped, upstream has it all" in user.run("refresh", "demo/1.0", "--to", "2.0")
    assert "has the change in" in user.refused("import", "demo/2.0", fix, "--3way")


def test_a_named_base(user, fix):
    renamed = OLD.replace("rest", "left").replace("limit", "most")
    user.pin("1.0", files(renamed))
    make_wheel(user.wheels, "2.0", files(MAIN))
    make_wheel(user.wheels, "3.0", files(CLASHING))
    assert "is not the base" in user.refused("import", "demo/1.0", fix, "--3way", "--base", "3.0")
    assert "from demo/2.0" in user.run("import", "demo/1.0", fix, "--3way", "--base", "2.0")
    assert user.result() == fixed(renamed)


@pytest.mark.parametrize("squash", [[], ["--squash"]])
def test_commits_find_their_base_by_blob_id(user, tmp_path, squash):
    user.pin("1.0", files(OLD)).pin("2.0", files(MAIN))
    user.change("own", OLD.replace("str(", "repr("), OLD)
    second = fixed(MAIN).replace("+ 1", "+ 2")
    repository = history(
        tmp_path / "repository", files(MAIN), {PATH: fixed(MAIN)}, {PATH: second, "demo/new.py": "x = 1\n"}
    )
    mailbox = user.write("pr.mbox", output(repository, "format-patch", "--stdout", "base"))
    assert "from demo/2.0" in user.run("import", "demo/1.0", mailbox, "--3way", *squash)
    assert len(user.listing().read_text().split()) == 3 - len(squash)
    assert user.result() == fixed(OLD).replace("+ 1", "+ 2").replace("str(", "repr(")
    assert user.result("demo/new.py") == "x = 1\n"


@pytest.mark.parametrize("action", ["--continue", "--skip", "--abort"])
def test_a_conflict_stops_as_a_refresh_does(user, fix, action):
    user.pin("1.0", files(CLASHING))
    stopped = user.json("import", "demo/1.0", fix, "--3way", status=3)
    assert stopped["stopped_at"] == "fix.patch" and not user.listing().read_text()
    user.run("import", "demo/1.0", fix, "--3way", status=1)
    user.run("refresh", "--continue", status=3)
    resolved = CLASHING.replace("max(chosen)", "max(chosen) + 1")
    (user.root / "checkouts/refresh" / PATH).write_text(resolved)
    user.run("refresh", action)
    assert user.result() == (resolved if action == "--continue" else CLASHING)


@pytest.mark.parametrize(
    "release",
    [
        files(OLD + "\n\n" + OLD.replace("schedule", "plan").replace("report", "tell")),
        files("def other():\n    return 1\n"),
        {"demo/__init__.py": ""},
    ],
    ids=["twins", "no such code", "no such file"],
)
def test_a_hunk_without_a_certain_place_is_a_conflict(user, fix, release):
    user.pin("1.0", release)
    assert "has no certain place" in user.run("import", "demo/1.0", fix, "--3way", status=3)
    assert "sum(chosen) + 1" in (user.root / "checkouts/refresh" / PATH).read_text()
    user.run("refresh", "--continue", "--accept", status=3)
    assert not user.listing().read_text()


def test_a_backport_that_needs_what_the_release_lacks_stops(user):
    main = "import math\n\n\nLIMIT = 1\nOTHER = 2\n\n\n" + MAIN
    user.pin("1.0", files(OLD))
    change = user.write("fix.patch", diff(PATH, main, main.replace("sum(chosen)", "math.fsum(chosen)")))
    assert user.json("import", "demo/1.0", change, "--3way", status=3)["patches"][0]["status"] == "broken"


def test_a_vanished_nightly_names_the_way_out(user, tmp_path):
    wheel = make_wheel(user.wheels, "1.1.dev3+gabc")
    user.run("pin", "demo/1.1.dev3+gabc")
    wheel.unlink()
    shutil.rmtree(tmp_path / "cache")
    said = user.run("check", status=1)
    assert "has vanished from its index" in said and "--site DIR --replace" in said


def test_a_known_base_keeps_a_hunk_out_of_a_twin_method(user, tmp_path):
    body = "".join(f"        x += {number}\n" for number in range(7)) + "        return x\n\n"
    old = f"class Runner:\n    def one(self, x):\n{body}"
    main = f"{old}    def two(self, x):\n{body}"
    user.pin("1.0", files(old)).pin("2.0", files(main))
    repository = history(tmp_path / "repository", files(main), {PATH: old + main[len(old) :].replace("+= 3", "-= 3")})
    fix = user.write("fix.patch", output(repository, "diff", "base"))
    assert "matches in Runner.one, but was made for Runner.two" in user.refused("import", "demo/1.0", fix)
    user.pin("1.5", files(main.replace("two", "renamed").replace("x += 0", "x += 10", 1)))
    user.run("import", "demo/1.5", fix)
