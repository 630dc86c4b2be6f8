"""Selecting patches: by option, by profile, and by commenting a line out."""

import json
import zipfile

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forkq.base.tree import File
from forkq.queue.apply import Stack
from forkq.queue.history import History
from forkq.upstream import Upstream
from forkq.upstream.pin import Pin, SeriesName
from tests.tool.support import HEADER, code, diff, git, make_wheel, snapshot

PATH = "demo/core.py"
BASE = code("""
    A = 1
    B = 2
    C = 3


    class Box:
        def size(self):
            return 1


    def total(box: Box):
        count = box.size()
        return count
""")
FILES = {"demo/__init__.py": "", PATH: BASE}
FIRST, SECOND, THIRD = ("A = 1\n", "A = 10\nA2 = 11\n"), ("B = 2\n", "B = 20\n"), ("C = 3\n", "C = 3\nD = 4\n")


def edited(*edits, text=BASE):
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    return text


def stack_up(user, /, **edits):
    """A series in which each patch is made on top of the ones before it."""
    user.pin(files=FILES)
    text = BASE
    for name, edit in edits.items():
        user.change(name, edited(edit, text=text), text)
        text = edited(edit, text=text)
    return user


def built(user, *options, version="1.0"):
    with zipfile.ZipFile(user.build(version, *options)) as wheel:
        return wheel.read(PATH).decode()


def profiles(user, text):
    (user.root / "series/demo/profiles.toml").write_text(code(text))


def disable(user, name, version="1.0"):
    user.listing(version).write_text(user.listing(version).read_text().replace(f"{name}.patch", f"# {name}.patch"))


def enable_all(user, version="1.0"):
    user.listing(version).write_text(user.listing(version).read_text().replace("# ", ""))


@pytest.fixture
def three(user):
    """Each patch has the lines of the others in its context."""
    stack_up(user, first=FIRST, second=SECOND, third=THIRD)
    profiles(
        user, '[outer]\ndescription = "The ends"\npatches = ["first", "third.patch"]\n[mid-01]\npatches = ["second"]\n'
    )
    return user


@pytest.mark.parametrize(
    ("options", "edits"),
    [
        ("--only third", [THIRD]),
        ("--only third --only second.patch", [SECOND, THIRD]),
        ("--without second", [FIRST, THIRD]),
        ("--until second", [FIRST, SECOND]),
        ("--profile outer", [FIRST, THIRD]),
        ("--profile outer --without first", [THIRD]),
    ],
)
def test_a_selection_gives_just_its_edits(three, options, edits):
    assert built(three, *options.split()) == edited(*edits)
    three.run("check", *options.split())
    assert len(three.json("review", "demo", *options.split())["patches"]) == len(edits)


@settings(max_examples=300)
@given(st.data())
def test_any_accepted_subset_gives_the_tree_of_those_edits_alone(data):
    """The model knows each line by its identity. The files have so few distinct lines that a search would go wrong."""
    original = [(number, data.draw(st.sampled_from("ab")) + "\n") for number in range(12)]
    pin = Pin(SeriesName.parse("demo/1.0"), "wheel", "demo", "", ())
    stack = Stack(Upstream(pin, {"demo/f.txt": File.of(text for _, text in original)}, built=True))

    def carry_out(lines, edit):
        """Remove a run of lines, and put others after a line. None if a line that it names is not there."""
        removed, after, added = edit
        identities = [identity for identity, _ in lines]
        if not set(removed) <= set(identities) or (not removed and after is not None and after not in identities):
            return None
        start = identities.index(removed[0]) if removed else 0 if after is None else identities.index(after) + 1
        return [*lines[:start], *added, *(line for line in lines[start:] if line[0] not in removed)]

    lines, edits, ancestors = original, {}, {}
    for name in map(str, range(data.draw(st.integers(2, 6)))):
        start = data.draw(st.integers(0, len(lines)))
        end = min(start + data.draw(st.integers(0, 2)), len(lines))
        added = [((name, n), data.draw(st.sampled_from("abc")) + "\n") for n in range(data.draw(st.integers(0, 2)))]
        assume(added or start < end)
        top, bottom = max(start - 3, 0), min(end + 3, len(lines))
        parts = [(" ", lines[top:start]), ("-", lines[start:end]), ("+", added), (" ", lines[end:bottom])]
        old, new = bottom - top, bottom - top - (end - start) + len(added)
        assume(old and new)
        body = "".join(sign + text for sign, part in parts for _, text in part)
        stack.push_text(name, f"--- a/demo/f.txt\n+++ b/demo/f.txt\n@@ -{top + 1},{old} +{top + 1},{new} @@\n{body}")
        edits[name] = [identity for identity, _ in lines[start:end]], lines[start - 1][0] if start else None, added
        if added:  # without this edit, a line that followed its last one follows what stood there before
            ancestors[added[-1][0]] = lines[end - 1][0] if end else None
        lines = carry_out(lines, edits[name])
    assert not stack.problems
    history, chosen = History(stack), data.draw(st.sets(st.sampled_from(sorted(edits))))
    for name in sorted(edits, reverse=True):
        chosen |= history.needs[name].keys() if name in chosen else set()
    lines = original
    for name in sorted(chosen):
        removed, after, added = edits[name]
        while isinstance(after, tuple) and after[0] not in chosen and not removed:
            assume(after in ancestors)  # another patch removed the rest of that run
            after = ancestors[after]
        lines = carry_out(lines, (removed, after, added))
        assert lines is not None, "a subset was accepted that lacks a line which it changes"
    assert history.subset(chosen).tree["demo/f.txt"].lines == [text for _, text in lines]


HELPER = ("C = 3\n", "C = 3\n\n\ndef helper():\n    return 5\n")
NEEDS = {
    "changes its line": (FIRST, ("A2 = 11", "A2 = 12")),
    "inserts between its lines": (FIRST, ("A2 = 11\n", "X = 0\nA2 = 11\n")),
    "inserts where it removed": (("B = 2\n", ""), ("C = 3\n", "X = 0\nC = 3\n")),
    "extends its block": (("    return count\n", "    if count:\n        count += 1\n    return count\n"), ("    return count\n", "        count *= 2\n    return count\n")),
    "calls its function": (HELPER, ("return count", "return count + helper()")),
    "uses its local": (("    count = box.size()\n", "    extra = 2\n    count = box.size()\n"), ("return count", "return count + extra")),
    "calls its method": (("        return 1\n", "        return 1\n\n    def weight(self):\n        return 2\n"), ("return count", "return count + box.weight()")),
    "uses its import": (("A = 1\n", "import os\n\nA = 1\n"), ("return count", "return count + len(os.sep)")),
    "renames what it stops using": (("count = box.size()", "count = 1"), ("def size(self)", "def volume(self)")),
    "removes the rest of a block": (("        return 1\n", "        print()\n        return 1\n"), ("        return 1\n", "")),
    "passes its parameter": (("def size(self)", "def size(self, unit=1)"), ("box.size()", "box.size(2)")),
}  # fmt: skip


@pytest.mark.parametrize("case", NEEDS)
def test_a_patch_that_needs_an_omitted_one_is_refused_naming_both(user, case):
    stack_up(user, base=NEEDS[case][0], user=NEEDS[case][1])
    output = user.refused("wheels", "--only", "user")
    assert "user.patch" in output and "needs base.patch" in output
    assert user.json("list")["series"][0]["patches"][1]["needs"] == ["base.patch"]
    profiles(user, '[alone]\npatches = ["user"]\n[both]\npatches = ["user", "base"]\n')
    (series,) = user.json("check", status=1)["series"]
    assert {profile["name"]: profile["ok"] for profile in series["profiles"]} == {"alone": False, "both": True}


def test_a_patch_inside_a_function_whose_header_another_rewords_is_independent(user):
    body = ("    count = box.size()\n", "    assert box\n    count = box.size()\n")
    stack_up(user, header=("def total(box: Box):", "def total(box: Box, unit=1):"), body=body)
    assert built(user, "--only", "body") == edited(body)


def test_a_patch_that_continues_a_list_needs_the_one_that_added_the_comma(user):
    before = 'NAMES = [\n    "a"\n]\n'
    comma = before.replace('"a"', '"a",')
    user.pin(files=FILES | {PATH: before}).change("comma", comma, before)
    user.change("more", comma.replace("]", '    "b",\n]'), comma)
    assert "needs comma.patch" in user.refused("wheels", "--only", "more")


def test_an_adapter_that_uses_what_another_patch_adds_needs_it(user):
    stack_up(user, base=HELPER).kernel("adapter.py", "from demo.core import helper\n")
    user.add("hook", diff("demo/__init__.py", "", "from demo.forkq_kernels import adapter\n"))
    assert "hook.patch: kernels/adapter.py:1: needs base.patch" in user.refused("wheels", "--without", "base")


def test_renames_and_modes_follow_the_selection(three):
    rename = "diff --git a/demo/core.py b/demo/b.py\nrename from demo/core.py\nrename to demo/b.py\n"
    three.add("mode", "diff --git a/demo/core.py b/demo/core.py\nold mode 100644\nnew mode 100755\n")
    three.add("rename", rename)
    with zipfile.ZipFile(three.build("1.0", "--only", "second", "--only", "rename")) as wheel:
        assert wheel.read("demo/b.py").decode() == edited(SECOND) and PATH not in wheel.namelist()
        assert not wheel.getinfo("demo/b.py").external_attr >> 16 & 0o100


def test_files_that_a_patch_creates_and_requires_headers_are_needs(three):
    three.add("new", diff("demo/new.py", None, "X = 1\n"))
    three.add("more", diff("demo/new.py", "X = 1\n", "X = 1\nY = 2\n"), header=f"Requires: first, secnod\n{HEADER}")
    output = three.refused("wheels", "--only", "more")
    assert "needs new.patch" in output and "needs first.patch" in output and "Requires:" in output
    assert "(needs new.patch, first.patch)" in three.run("list")
    assert "requires secnod, which the series lacks\n  The nearest name is second.patch" in three.run("check")


def test_wheels_of_selections_lie_side_by_side_and_record_them(three):
    whole = three.build()
    assert three.build("1.0", "--until", "third") == whole
    outer, middle = (three.build("1.0", "--profile", name) for name in ("outer", "mid-01"))
    some = three.build("1.0", "--only", "first")
    assert ".outer-" in outer.name and ".mid.1-" in middle.name
    three.kernel("new.py", "")
    newer = three.build("1.0", "--profile", "outer")
    assert set(whole.parent.glob("*.whl")) == {whole, middle, some, newer}
    with zipfile.ZipFile(newer) as wheel:
        manifest = json.loads(wheel.read(next(name for name in wheel.namelist() if name.endswith("forkq.json"))))
    assert (manifest["selection"]["profile"], manifest["selection"]["omitted"]) == ("outer", ["second.patch"])


def test_apply_switches_between_selections_all_or_nothing(three, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(make_wheel(tmp_path / "stock", files=FILES)) as wheel:
        wheel.extractall(site)
    stock = snapshot(site)
    three.run("apply", "--site", site, "--profile", "outer")
    assert "selection: profile outer" in three.run("status", "--site", site)
    assert three.json("status", "--site", site)["installations"][0]["current"]
    before = snapshot(site)
    three.refused("apply", "--site", site, "--profile", "none")
    assert snapshot(site) == before
    three.run("apply", "--site", site, "--profile", "mid-01")
    assert (site / PATH).read_text() == edited(SECOND)
    three.run("revert", "--site", site)
    assert snapshot(site) == stock


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[a]\npatches = [\n  "first",\n  "secnod",\n]\n', ["profiles.toml:4", "[a]", "nearest name is second.patch"]),
        ('[a]\npatches = []\n[b]\npatchs = ["first"]\n', ["profiles.toml:4", "patchs", "nearest name is patches"]),
        ('[a]\npatches = "first"\n', ["profiles.toml:2", "must be a list"]),
        ('[a]\ndescription = "x"\n', ["profiles.toml:1", "patches is missing"]),
        ("[a]\npatches = [first]\n", ["profiles.toml", "line 2"]),
        ('patches = ["first"]\n', ["profiles.toml:1", "not a profile"]),
        ('[qwen3.5]\npatches = ["first"]\n', ["profiles.toml:1", '["qwen3.5"]']),
        ("[a-b]\npatches = []\n[A_B]\npatches = []\n", ["profiles.toml:3", "same label"]),
    ],
)
def test_a_malformed_profile_is_explained(three, text, expected):
    profiles(three, text)
    for arguments in (["check"], ["wheels", "--profile", "a"], ["list"]):
        output = three.refused(*arguments)
        assert [part for part in expected if part not in output] == []
    three.build()


@pytest.mark.parametrize("options", ["--only third --until first", "--only third --without third"])
def test_options_that_cancel_out_build_no_stock_wheel(three, options):
    assert "no patch of demo/1.0 is left" in three.refused("wheels", *options.split())


def test_unknown_names_get_the_nearest(three):
    output = three.refused("wheels", "--profile", "outre")
    assert "series/demo/profiles.toml has no profile outre" in output and "nearest name is outer" in output
    for option in ("--only", "--without", "--until"):
        output = three.refused("check", "demo", option, "thrid")
        assert "nearest name is third.patch" in output and "series/demo/1.0/series" in output


def test_a_commented_out_patch_is_disabled(three):
    disable(three, "first")
    assert built(three) == edited(SECOND, THIRD)
    assert "first.patch   (disabled)" in three.run("list")
    assert "profile outer: not offered" in three.run("check")
    assert "disabled" in three.refused("wheels", "--only", "first")
    three.listing().write_text("second.patch\nthird.patch\n")
    assert "not listed in the series" in three.refused("check")


def test_a_subset_is_placed_by_its_lines_where_a_search_would_find_a_twin(user):
    block = "a\nb\nc\nd\ne\nf\ng\n"
    user.pin(files=FILES | {"demo/t.txt": block * 3})
    user.add(
        "top",
        "--- a/demo/t.txt\n+++ b/demo/t.txt\n@@ -1,3 +1,10 @@\n"
        + "".join(f"+{c}\n" for c in "abcdefg")
        + " a\n b\n c\n",
    )
    user.add("mark", "--- a/demo/t.txt\n+++ b/demo/t.txt\n@@ -15,7 +15,7 @@\n a\n b\n c\n-d\n+D\n e\n f\n g\n")
    disable(user, "top")
    assert user.result("demo/t.txt") == block + block.replace("d", "D") + block
    user.run("refresh", "demo/1.0", status=None)
    assert user.result("demo/t.txt") == block + block.replace("d", "D") + block


def test_a_disabled_patch_need_not_apply(three):
    three.add("rotten", diff(PATH, "gone\n", "new\n"))
    three.add("garbage", b"not a patch")
    disable(three, "rotten")
    disable(three, "garbage")
    assert built(three) == edited(FIRST, SECOND, THIRD)
    three.run("refresh", "demo/1.0", "--to", "2.0", "--wheel", make_wheel(three.wheels, "2.0", FILES))
    assert three.patch("garbage", "2.0").read_bytes() == b"not a patch"


def test_export_and_import_keep_a_disabled_patch_ready_to_enable(three):
    disable(three, "first")
    folder, before = three.checkout(), snapshot(three.root / "diffs")
    assert (folder / PATH).read_text() == edited(SECOND, THIRD)
    assert {patch["status"] for patch in three.json("export", "demo")["patches"]} == {"unchanged"}
    assert snapshot(three.root / "diffs") == before
    more, last = ("D = 4\n", "D = 4\nE = 5\n"), ("return count", "return -count")
    (folder / PATH).write_text(edited(SECOND, THIRD, more))
    git(folder, "commit", "-a", "--amend", "--no-edit")
    three.run("export", "demo")
    now = edited(SECOND, THIRD, more)
    three.run("import", "demo", three.write("last.patch", diff(PATH, now, edited(last, text=now))))
    assert built(three) == edited(SECOND, THIRD, more, last)
    enable_all(three)
    assert built(three) == edited(FIRST, SECOND, THIRD, more, last)


def test_refresh_carries_a_disabled_patch_and_reports_the_profiles_that_it_breaks(three):
    disable(three, "first")
    new = "import os\n\n\n\n" + edited(THIRD)
    wheel = make_wheel(three.wheels, "2.0", FILES | {PATH: "import os\n\n\n\n" + BASE})
    assert "stays disabled" in three.run("refresh", "demo/1.0", "--to", "2.0", "--wheel", wheel)
    assert built(three, version="2.0") == edited(SECOND, text=new)
    enable_all(three, "2.0")
    assert built(three, version="2.0") == edited(FIRST, SECOND, text=new)
    three.add("last", diff("demo/__init__.py", "", "X = 1\n"), "2.0")
    profiles(three, '[late]\npatches = ["last"]\n[lenient]\npatches = ["first"]\noptional = ["last"]\n')
    wheel = make_wheel(three.wheels, "3.0", FILES | {"demo/__init__.py": "X = 1\n"})
    for dry_run in (["--dry-run"], []):
        output = three.run("refresh", "demo/2.0", "--to", "3.0", "--wheel", wheel, *dry_run)
        assert "The profile late is broken: the new series lacks last" in output and "lenient" not in output
    assert built(three, "--profile", "lenient", version="3.0") == edited(FIRST)


def test_renumbering_lets_a_commented_out_patch_be_deleted_or_enabled_again(three):
    three.listing().write_text("first.patch\nsecond.patch\nthird.patch\nlast.patch\n")
    now = edited(FIRST, SECOND, THIRD)
    last = ("return count", "return -count")
    three.patch("last").write_text(HEADER + diff(PATH, now, edited(last, text=now)))
    disable(three, "third")
    three.run("refresh", "demo/1.0")
    assert built(three) == edited(FIRST, SECOND, last)
    three.patch("third").unlink()
    assert built(three) == edited(FIRST, SECOND, last)
