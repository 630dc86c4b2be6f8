"""`add` and `propagate`, and resolutions that a team shares."""

import shutil

import pytest

from tests.tool.support import User, code, diff, git, invoke, make_wheel, snapshot

PATH = "demo/core.py"
OLD = code("""
    LIMIT = 1


    def scale(x):
        return x * 2


    def shift(x):
        return x + 1
""")
NEW = OLD.replace("x * 2", "x * LIMIT")
HOOK = "def shift(x):\n    from demo.forkq_kernels.adapter import step\n\n    return x + step()\n"
HELPER = "\n\ndef helper():\n    return 5\n"


def files(text):
    return {"demo/__init__.py": "", PATH: text}


def hooked(text):
    return text.replace("def shift(x):\n    return x + 1\n", HOOK)


def tripled(text):
    return text.replace("return x * ", "return 3 * x * ")


@pytest.fixture
def shop(tmp_path):
    """Another queue. `triple` is adapted to each release, and `use` needs `helper` without saying so."""
    shop = User(tmp_path / "shop")
    for version, text in (("1.0", OLD), ("5.0", NEW)):
        shop.pin(version, files(text))
        shop.change("triple", tripled(text), text, version=version)
        shop.change("hook", hooked(tripled(text)), tripled(text), version=version)
        now = hooked(tripled(text))
        shop.change("helper", now + HELPER, now, version=version)
        shop.add("use", diff("demo/__init__.py", "", "from demo.core import helper\n"), version)
    shop.kernel("adapter.py", "from .fast.step import step\n")
    shop.kernel("fast/__init__.py", "")
    shop.kernel("fast/step.py", "def step():\n    return 7\n")
    shop.kernel("fast/tables/h200.json", "{}\n")
    shop.kernel("unrelated.py", "")
    return shop


@pytest.fixture
def mine(user):
    return user.pin("2.0", files("import os\n" + NEW))


def add(user, shop, *arguments, **options):
    return user.run("add", "demo/2.0", *arguments, "--from", shop.root, **options)


def test_add_takes_a_patch_with_the_kernels_that_it_reaches(mine, shop):
    add(mine, shop, "hook")
    assert mine.listing("2.0").read_text() == "hook.patch\n"
    assert mine.result(version="2.0") == "import os\n" + hooked(NEW)
    kernels = {name for name, entry in snapshot(mine.root / "kernels").items() if entry}
    assert kernels == {"__init__.py", "adapter.py", "fast/__init__.py", "fast/step.py", "fast/tables/h200.json"}
    mine.run("check")


def test_add_takes_the_patches_that_one_needs(mine, shop):
    add(mine, shop, "use")
    assert mine.listing("2.0").read_text() == "helper.patch\nuse.patch\n"
    mine.run("check")


def test_add_starts_from_a_farther_release_if_that_carries_better(mine, shop):
    assert "From demo/5.0 to demo/2.0" in add(mine, shop, "triple", "--dry-run")
    assert mine.listing("2.0").read_text() == ""
    add(mine, shop, "triple")
    assert mine.result(version="2.0") == "import os\n" + tripled(NEW)


def test_add_never_overwrites_the_users_kernels_in_silence(mine, shop):
    mine.kernel("adapter.py", "mine = 1\n")
    assert "kernels/adapter.py" in mine.refused("add", "demo/2.0", "hook", "--from", shop.root)
    assert "Replaced kernels/adapter.py" in add(mine, shop, "hook", "--force")
    (saved,) = mine.root.glob(".forkq/saved/*/kernels/adapter.py")
    assert saved.read_text() == "mine = 1\n"


def test_add_offers_the_update_and_keeps_what_only_the_user_changed(mine, shop):
    add(mine, shop, "hook")
    mine.kernel("adapter.py", "from .fast.step import step  # mine\n")
    before = snapshot(mine.root)
    assert "up to date" in add(mine, shop, "hook")
    shop.kernel("fast/step.py", "def step():\n    return 8\n")
    assert "an update of kernels/fast/step.py" in add(mine, shop, "hook")
    assert snapshot(mine.root) == before
    add(mine, shop, "hook", "--update")
    assert "return 8" in (mine.root / "kernels/fast/step.py").read_text()
    for version in ("1.0", "5.0"):
        for path in (shop.patch("hook", version), shop.patch("helper", version)):
            path.write_text(path.read_text().replace("x + step()", "x - step()"))
    assert "an update of hook.patch" in add(mine, shop, "hook")
    add(mine, shop, "hook", "--update")
    assert "x - step()" in mine.result(version="2.0") and "# mine" in (mine.root / "kernels/adapter.py").read_text()
    assert "up to date" in add(mine, shop, "hook")


def test_what_an_update_needs_comes_with_it_and_before_it(mine, shop):
    add(mine, shop, "hook")
    for version in ("1.0", "5.0"):
        shop.patch("hook", version).write_text("Requires: triple.patch\n" + shop.patch("hook", version).read_text())
    assert "There is an update of hook.patch" in add(mine, shop, "hook")
    assert mine.listing("2.0").read_text() == "hook.patch\n"
    add(mine, shop, "hook", "--update")
    assert mine.listing("2.0").read_text() == "triple.patch\nhook.patch\n"
    assert mine.result(version="2.0") == "import os\n" + hooked(tripled(NEW))


def test_add_stops_at_a_conflict_and_writes_nothing_until_it_is_resolved(user, shop):
    theirs = NEW.replace("return x + 1", "return sum([x, 2])")
    user.pin("2.0", files(theirs))
    add(user, shop, "hook", status=3)
    assert not (user.root / "kernels/adapter.py").exists()
    assert "`forkq add` from demo/1.0 to demo/2.0 stopped at hook.patch" in user.run("refresh", "--status")
    (user.root / "checkouts/refresh" / PATH).write_text(hooked(NEW))
    user.run("refresh", "--continue")
    assert user.result(version="2.0") == hooked(NEW) and (user.root / "kernels/adapter.py").exists()


def test_add_names_the_nearest_patch(mine, shop):
    assert "nearest name is hook.patch" in mine.refused("add", "demo/2.0", "hok", "--from", shop.root)


def committed(user):
    git(user.root, "init", "-q")
    git(user.root, "add", "-A")
    git(user.root, "commit", "-qm", "Save")
    return user


def rewrite(user, version, name, old, new):
    """Change a patch as a user does: in a checkout."""
    folder = user.checkout(version)
    (folder / PATH).write_text((folder / PATH).read_text().replace(old, new))
    commit = git(folder, "log", "--format=%H", f"--grep=Patch-Name: {name}.patch").strip()
    git(folder, "commit", "-qam", f"fixup! {commit}")
    git(folder, "-c", "sequence.editor=true", "rebase", "-qi", "--autosquash", "upstream")
    user.run("export", f"demo/{version}")


FIX = ("    return x + step()\n", "    x = abs(x)\n    return x + step()\n")


def test_propagate_carries_only_the_change(shop):
    assert "not a git revision" in shop.refused("propagate", "hook", "--from", "demo/5.0")
    rewrite(shop, "1.0", "hook", "import step\n", "import step  # adapted\n")
    committed(shop)
    assert "has not changed" in shop.refused("propagate", "hook", "--from", "demo/5.0")
    rewrite(shop, "5.0", "hook", "\n\n    return x + step()\n", "\n\n    x = abs(x)\n    return x + step()\n")
    rewrite(shop, "5.0", "triple", "3 * x", "4 * x")
    shop.patch("hook", "5.0").write_text(shop.patch("hook", "5.0").read_text().replace("Because.", "For speed."))
    shop.run("propagate", "hook", "--from", "demo/5.0")
    expected = hooked(tripled(OLD)).replace(*FIX).replace("import step\n", "import step  # adapted\n") + HELPER
    assert shop.result() == expected
    assert "+    x = abs(x)" in shop.patch("hook").read_text() and "For speed." in shop.patch("hook").read_text()
    before = snapshot(shop.root / "diffs")
    git(shop.root, "commit", "-qam", "Fix")
    output = shop.run("propagate", "hook", "--from", "demo", "--since", "HEAD~1")
    assert "no line of code is left" in output and "demo/1.0 stays as it is" in output
    assert snapshot(shop.root / "diffs") == before


def test_propagate_and_review_name_a_disabled_patch(shop):
    shop.pin("3.0", files(NEW)).change("triple", tripled(NEW), NEW, version="3.0")
    committed(shop)
    shop.listing("3.0").write_text("# triple.patch\n")
    assert "triple.patch is disabled, not deleted" in shop.run("review", "--against", "HEAD")
    shop.patch("triple", "5.0").write_text(shop.patch("triple", "5.0").read_text().replace("Because.", "For speed."))
    assert "triple.patch is disabled in demo/3.0" in shop.run("propagate", "triple", "--from", "demo/5.0")


@pytest.mark.parametrize("ending", ["--continue", "--skip", "--abort"])
def test_propagate_stops_at_a_conflict_and_then_goes_on_to_the_next_series(shop, ending):
    shop.pin("3.0", files(NEW)).change("triple", tripled(NEW), NEW, version="3.0")
    shop.patch("triple").write_text(shop.patch("triple").read_text().replace("3 * x * 2", "6 * x"))
    shop.patch("hook").write_text(shop.patch("hook").read_text().replace("3 * x * 2", "6 * x"))
    committed(shop)
    rewrite(shop, "5.0", "triple", "3 * x", "4 * x")
    shop.run("propagate", "triple", "--from", "demo/5.0", "--to", "demo/1.0", "demo/3.0", status=3)
    stands = shop.json("refresh", "--status")
    assert (stands["to"], stands["unresolved"], stands["pending"]) == ("demo/1.0", [PATH], ["demo/3.0"])
    (shop.root / "checkouts/refresh" / PATH).write_text(OLD.replace("x * 2", "8 * x"))
    shop.run("refresh", ending)
    assert ("8 * x" if ending == "--continue" else "6 * x") in shop.result()
    assert ("3 * x" if ending == "--abort" else "4 * x") in shop.result(version="3.0")
    assert shop.listing().read_text() == "triple.patch\nhook.patch\nhelper.patch\nuse.patch\n"
    assert shop.json("refresh", "--status") == {"in_progress": False}


@pytest.fixture
def resolved(user):
    """A conflict in core.py was resolved, with an edit of other.py as well, and the refresh was undone."""
    other = {"demo/other.py": "A = 1\n"}
    user.pin(files=files(OLD) | other)
    user.add("p", diff(PATH, OLD, OLD.replace("x * 2", "x + x")) + diff("demo/other.py", "A = 1\n", "A = 2\n"))
    make_wheel(user.wheels, "2.0", files(NEW) | other)
    user.run("refresh", "demo/1.0", "--to", "2.0", status=3)
    (user.root / "checkouts/refresh" / PATH).write_text(NEW.replace("x * LIMIT", "sum([x] * LIMIT)"))
    (user.root / "checkouts/refresh/demo/other.py").write_text("A = 3\n")
    user.run("refresh", "--continue")
    for folder in ("series", "diffs"):
        shutil.rmtree(user.root / folder / "demo/2.0")
    return user


def test_a_teammate_reuses_a_committed_resolution(resolved, tmp_path):
    git(tmp_path, "clone", "-q", committed(resolved).root, "teammate")
    assert "a remembered resolution" in invoke("-C", tmp_path / "teammate", "refresh", "demo", "--to", "2.0").output
    assert "sum([x] * LIMIT)" in (tmp_path / "teammate/diffs/demo/2.0/p.patch").read_text()


def test_a_resolution_where_the_first_release_kept_them_still_counts(resolved):
    (resolved.root / "resolutions").rename(resolved.root / ".forkq/resolutions")
    assert "a remembered resolution" in resolved.run("refresh", "demo", "--to", "2.0")
    assert "Forgot 1 resolution" in resolved.run("refresh", "--forget")


def test_an_edit_to_one_file_does_not_forget_the_resolution_of_another(resolved):
    resolved.patch("p").write_text(resolved.patch("p").read_text().replace("A = 2", "A = 20"))
    output = resolved.run("refresh", "demo/1.0", "--to", "2.0", status=3)
    assert "that edit no longer fits" in output and "+A = 3" in output
    resolved.run("refresh", "--continue")
    assert "sum([x] * LIMIT)" in resolved.result(version="2.0")
    assert resolved.result("demo/other.py", "2.0") == "A = 20\n"
