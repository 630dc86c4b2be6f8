"""Seeded properties of diff, apply, export and revert."""

import subprocess
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from forkq.base.errors import ForkqError
from forkq.base.tree import File
from forkq.importer.diffs import read_diffs
from forkq.importer.transport import to_text
from forkq.merge.lines import merge_lines
from forkq.patch import edits_between, write_patch
from forkq.patch.reader import read_patch
from forkq.queue.apply import Stack
from forkq.queue.seriesfile import SeriesFile
from forkq.upstream import Upstream
from forkq.upstream.pin import Pin, SeriesName
from tests.tool.support import AWKWARD, CORE, User, diff, git, make_wheel, snapshot

LINES = st.lists(
    st.sampled_from(["a\n", "b\n", "c\n", "\n", "  d\n", "-- \n", "++ x\n", "@@ é\n", "\\ f\r\n", "\x0c\n"]),
    max_size=24,
)
TEXTS = st.builds(lambda lines, end: "".join(lines) + end, LINES, st.sampled_from(["", "", "end"]))
TREES = st.dictionaries(st.sampled_from(["demo/a.txt", "demo/b c.txt", "demo/sub/é.txt"]), TEXTS)
INIT = {"demo/__init__.py": ""}
CLEAN = (AWKWARD / "accept/mail.patch").read_bytes()


def files(texts):
    return {path: File(text.encode()) for path, text in texts.items()}


def stack_of(texts):
    return Stack(Upstream(Pin(SeriesName.parse("demo/1"), "wheel", "demo", "", ()), files(INIT | texts), built=True))


def patch_between(old, new):
    return write_patch("", edits_between(files(old), dict.fromkeys(old) | files(new)))


@settings(max_examples=300)
@given(TREES, TREES)
def test_diff_then_apply_gives_the_target(old, new):
    stack = stack_of(old)
    if old != new:
        stack.push_text("p", patch_between(old, new))
    assert (stack.problems, dict(stack.tree)) == ([], files(INIT | new))


@settings(max_examples=150)
@given(
    TEXTS,
    TEXTS,
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["a\n", "b\n", ""])), max_size=2),
    st.integers(1, 4),
)
def test_the_strict_apply_agrees_with_git_wherever_it_accepts(old, new, drift, context):
    lines = old.split("\n")
    for index, line in drift:
        lines.insert(min(index, len(lines) - 1), line[:1])
    target = "\n".join(lines)
    if old == new or "\x0c" in old + new:
        return
    patch = diff("demo/a.txt", old, new, context)
    stack = stack_of({"demo/a.txt": target})
    stack.push_text("p", patch)
    assert drift or not stack.problems
    if not stack.problems:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "demo").mkdir()
            Path(folder, "demo/a.txt").write_bytes(target.encode())
            subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch.encode(), cwd=folder, check=True)
            assert Path(folder, "demo/a.txt").read_bytes() == stack.tree["demo/a.txt"].data


@settings(max_examples=200)
@given(LINES, LINES)
def test_a_merge_with_one_side_unchanged_is_the_other(base, other):
    for mine, theirs in ((base, other), (other, base), (other, other)):
        merge = merge_lines(base, mine, theirs)
        assert (merge.conflicts, merge.lines()) == ([], other)


@settings(max_examples=12)
@given(TREES, st.lists(TREES, min_size=1, max_size=2))
def test_export_is_stable_and_apply_then_revert_is_the_identity(base, commits):
    with tempfile.TemporaryDirectory() as scratch:
        user = User(Path(scratch)).pin(files=INIT | base)
        folder = user.checkout()
        for tree in commits:
            for path in list(folder.rglob("*.txt")):
                path.unlink()
            for path, text in tree.items():
                (folder / path).parent.mkdir(exist_ok=True)
                (folder / path).write_bytes(text.encode())
            git(folder, "add", "-A")
            git(folder, "commit", "--allow-empty", "-m", "Change")
        user.run("export", "demo/1.0")
        exported = snapshot(user.root / "diffs")
        assert user.run("check") == "demo/1.0: ok\n"
        for command in ("checkout", "export"):
            user.run(command, "demo/1.0", Path(scratch, "again"))
        user.run("refresh", "demo/1.0")
        assert snapshot(user.root / "diffs") == exported

        site = Path(scratch, "site")
        with zipfile.ZipFile(make_wheel(user.wheels, files=INIT | base)) as wheel:
            wheel.extractall(site)
        stock = snapshot(site)
        user.run("apply", "--site", site)
        assert {str(path.relative_to(site)): path.read_bytes().decode() for path in site.rglob("*.txt")} == commits[-1]
        user.run("revert", "--site", site)
        assert snapshot(site) == stock


def damaged(data):
    pieces = st.sampled_from(
        [b"", b"\n", b"@@ ", b"--- ", b"+++ ", b"\\", b'"', b"0", b"9" * 12, b"\r", b"\xff", b"../", b"\0"]
    )
    cuts = st.lists(st.tuples(st.integers(0, len(data)), st.integers(0, 12), pieces), min_size=1, max_size=4)

    def apply(edits):
        result = data
        for start, size, piece in edits:
            result = result[:start] + piece + result[start + size :]
        return result

    return cuts.map(apply)


@settings(max_examples=400)
@given(damaged(CLEAN))
def test_the_readers_refuse_or_read_but_never_crash(data):
    with suppress(ForkqError):
        stack_of({"demo/core.py": CORE}).push(read_patch("p", data))
    stack = stack_of({"demo/core.py": CORE})
    try:
        texts = [
            write_patch(str(d.header), d.edits)
            for d in read_diffs("p", to_text("p", data, []), [], stack, drop_native=False)
            if d.edits
        ]
    except ForkqError:
        texts = []
    for text in texts:
        stack.push_text("p", text)
    assert stack.problems == []
    listing = SeriesFile.parse(data.decode("latin-1"))
    assert SeriesFile.parse(listing.rewritten(listing.names, ())).names == listing.names
