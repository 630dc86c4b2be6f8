"""`import` of what git, diff and quilt write: nothing is misread, and nothing is dropped without being named."""

import bz2
import lzma
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tool.support import CORE, DEMO, User, diff, git

TRIPLED = CORE.replace("*= 2", "*= 3")
FIX = diff("demo/core.py", CORE, TRIPLED)


def write(folder, files):
    """None removes a file, and a Path makes a link."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def history(folder, base, *commits, message="Change {}", dates=()):
    """A repository with the tag `base`, and *commits* on top."""
    git(folder.parent, "init", folder.name)
    for number, files in enumerate([base, *commits]):
        write(folder, files)
        git(folder, "add", "-A")
        date = [f"--date=2024-01-{dates[number % len(dates)]:02}T12:00:00Z"] if dates else []
        git(folder, "commit", "--allow-empty", "-m", message.format(number), *date)
    git(folder, "tag", "base", f"HEAD~{len(commits)}")
    return folder


def output(folder, *command):
    return subprocess.run(["git", "-C", folder, *command], check=True, capture_output=True).stdout


def package(user):
    with zipfile.ZipFile(user.build()) as wheel:
        names = [name for name in wheel.namelist() if ".dist-info/" not in name and "forkq_kernels" not in name]
        return {name: wheel.read(name).decode() for name in names}


PATHS = ["demo/a.txt", "demo/b.txt", "demo/sub/a.txt", "demo/tests/a.txt", "demo/ü x.txt"]
PATHS += ["tests/a.txt", "tests/unit/demo/a.txt", "docs/api/demo/b.txt", "README.md"]
LINES = ["same\n", "\n", "-- \n", "--\n", "++ b\n", "```\n", "\xa0x\n", "&nbsp;\n", "From here\r\n", "no end"]
OPERATIONS = st.tuples(
    st.sampled_from(["edit", "edit", "move", "copy", "remove", "empty", "link", "binary"]),
    st.sampled_from(PATHS),
    st.sampled_from(PATHS),
    st.integers(0, 12),
    st.sampled_from(LINES),
)
COMMANDS = [
    ["diff", "-C", "-C", "base", "HEAD"],
    ["diff", "-D", "--no-prefix", "base", "HEAD"],
    ["format-patch", "--stdout", "-C", "-C", "base"],
    ["format-patch", "--stdout", "--no-stat", "--no-renames", "base"],
    ["log", "-p", "base.."],
    ["log", "-p", "--reverse", "--stat", "-C", "base.."],
    ["log", "-p", "--oneline", "base.."],
]


def changed(tree, operations):
    tree = dict(tree)
    for kind, path, other, place, line in operations:
        text = tree.get(path)
        if kind == "edit":
            lines = (text if isinstance(text, str) else "").splitlines(keepends=True)
            tree[path] = "".join([*lines[:place], line, *lines[place + place % 2 :]])
        elif kind in ("move", "copy") and path != other and text is not None:
            tree[other], tree[path] = text, text if kind == "copy" else None
        elif kind not in ("move", "copy"):
            tree[path] = {"remove": None, "empty": "", "link": Path("elsewhere"), "binary": b"\0\1"}[kind]
    return tree


@settings(max_examples=40)
@given(
    st.sets(st.sampled_from(PATHS), min_size=3),
    st.lists(st.lists(OPERATIONS, min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from(COMMANDS),
    st.permutations([1, 2, 3]),
)
def test_a_random_history_gives_gits_tree_or_names_what_is_left_out(paths, commits, command, dates):
    trees = [{"demo/__init__.py": ""} | {path: "".join(f"{path} {n}\n" for n in range(12)) for path in sorted(paths)}]
    for operations in commits:
        trees.append(changed(trees[-1], operations))
    with tempfile.TemporaryDirectory() as scratch:
        message = "Change {}\n\nNot this:\n\n```diff\n" + diff("demo/__init__.py", "", "quoted\n") + "```\n"
        folder = history(Path(scratch, "clone"), *trees, message=message, dates=dates)
        user = User(Path(scratch)).pin(files={name: text for name, text in trees[0].items() if name[:5] == "demo/"})
        text = output(folder, *command)
        if b"diff --git" not in text:
            return
        report = user.run("import", "demo/1.0", "-", "--keep-going", stdin=text, status=None)
        ours = package(user)
        listed = output(folder, "ls-files", "-z", "demo").decode().split("\0")[:-1]
        theirs = {
            name: "link" if (folder / name).is_symlink() else (folder / name).read_bytes().decode() for name in listed
        }
    differing = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
    is_whole = all(isinstance(content, str | None) for tree in trees for content in tree.values())
    if is_whole and not re.search(rb'^(rename|copy) from (?!"?demo/)', text, re.MULTILINE):
        assert differing == set(), report
    elif "apply in either order" not in report:  # a file that is left out may be all that decides the order
        assert {name for name in differing if not re.search(rf"left out [^:]*{re.escape(name)}", report)} == set(), (
            report
        )


def test_a_copy_starts_from_the_unpatched_file(demo, tmp_path):
    files = {"demo/core.py": TRIPLED, "demo/other.py": CORE + "X = 1\n"}
    text = output(history(tmp_path / "clone", DEMO, files), "diff", "-C", "base")
    assert b"copy from" in text
    demo.run("import", "demo/1.0", "-", "--name", "p", stdin=text)
    assert package(demo) == DEMO | files
    demo.patch("p").write_bytes(text)
    assert package(demo) == DEMO | files


def test_moves_out_of_and_into_the_package(demo, tmp_path):
    folder = history(tmp_path / "clone", DEMO, {"demo/core.py": None, "examples/core.py": CORE})
    assert "moves out of the package" in demo.run("import", "demo/1.0", "-", stdin=output(folder, "diff", "base"))
    assert package(demo) == {"demo/__init__.py": ""}
    inwards = output(folder, "diff", "HEAD", "base")
    assert "--no-renames" in demo.refused("import", "demo/1.0", "-", stdin=inwards)


def test_a_removal_without_its_lines_is_held_against_the_blob_id(demo, tmp_path):
    other = history(tmp_path / "other", {"demo/core.py": TRIPLED}, {"demo/core.py": None})
    assert "another version" in demo.refused("import", "demo/1.0", "-", stdin=output(other, "diff", "-D", "base"))
    folder = history(tmp_path / "clone", DEMO, {"demo/core.py": None})
    demo.run("import", "demo/1.0", "-", stdin=output(folder, "diff", "-D", "base"))
    assert demo.result() is None


def test_shuffled_logs_and_mailboxes(demo, tmp_path):
    folder = history(tmp_path / "clone", DEMO, *({"demo/core.py": CORE + f"X = {n}\n"} for n in range(3)))
    mails = output(folder, "format-patch", "base").decode().split()
    mailbox = b"".join((folder / mails[index]).read_bytes() for index in (1, 2, 0))
    for user, text in ((demo, mailbox), (User(tmp_path / "second").pin(), output(folder, "show", "@~", "@", "@~2"))):
        user.run("import", "demo/1.0", "-", stdin=text)
        assert user.listing().read_text().split() == ["change-1.patch", "change-2.patch", "change-3.patch"]


@pytest.mark.parametrize(
    "path", ["benchmarks/new.py", "benchmarks/__init__.py", "docs/api/demo/core.py", "tools/x/demo/new.py"]
)
def test_a_path_that_resembles_one_of_the_package_stays_outside(user, path):
    user.pin(files=DEMO | {"demo/benchmarks/__init__.py": ""})
    assert f"left out {path}" in user.refused("import", "demo/1.0", "-", stdin=diff(path, None, "x = 1\n"))


def test_what_diff_only_mentions_is_named(demo, tmp_path):
    write(tmp_path / "a", DEMO | {"demo/x.bin": b"\0"})
    write(
        tmp_path / "b", {"demo/core.py": TRIPLED, "demo/x.bin": b"\0\1", "demo/new.json": "", "demo/__pycache__/x": ""}
    )
    text = subprocess.run(["diff", "-ru", "a", "b"], cwd=tmp_path, capture_output=True).stdout
    for report in (
        demo.refused("import", "demo/1.0", "-", stdin=text),
        demo.run("import", "demo/1.0", "-", "--keep-going", stdin=text),
    ):
        assert all(f"demo/{name}: the diff only mentions" in report for name in ("__init__.py", "x.bin", "new.json"))
    assert demo.result() == TRIPLED


def test_a_file_dated_1970_is_not_taken_for_a_missing_one(demo):
    demo.run(
        "import", "demo/1.0", "-", stdin=FIX.replace("core.py\n", "core.py\t1970-01-01 00:00:00.000000000 +0000\n")
    )
    assert demo.result() == TRIPLED


def test_quilt_writes_dev_null_for_an_empty_file(demo):
    demo.run("import", "demo/1.0", "-", stdin=diff("demo/__init__.py", None, "a = 1\n"))
    assert demo.result("demo/__init__.py") == "a = 1\n"


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_compressed_patches(demo, compress):
    data = compress(FIX.encode())
    assert "damaged compressed file" in demo.refused("import", "demo/1.0", "-", stdin=data[:-9])
    demo.add("p", data)
    assert demo.result() == TRIPLED


@pytest.mark.parametrize("quote", ["```diff\n{}```", "{}", "diff --git a/demo/core.py b/demo/core.py\n{}"])
def test_a_diff_that_the_message_quotes_is_not_applied(demo, tmp_path, quote):
    message = "Add X\n\nThis did not help:\n\n" + quote.format(FIX)
    folder = history(tmp_path / "clone", DEMO, {"demo/core.py": CORE + "X = 1\n"}, message=message)
    demo.run("import", "demo/1.0", "-", stdin=output(folder, "format-patch", "--stdout", "base"))
    assert demo.result() == CORE + "X = 1\n"
    assert "This did not help" in demo.patch("add-x").read_text()


def test_a_valid_diff_is_not_repaired(demo):
    text = "\xa0indented &amp; \x1b[1mbold\n"
    demo.run("import", "demo/1.0", "-", stdin="\x1b[0m\n&nbsp;\n" + diff("demo/notes.txt", None, text))
    assert demo.result("demo/notes.txt") == text


def test_links_and_binaries_are_named_and_can_be_left_out(demo, tmp_path):
    files = {"demo/core.py": TRIPLED, "demo/link.py": Path("core.py"), "demo/blob": b"\0"}
    text = output(history(tmp_path / "clone", DEMO, files), "diff", "--binary", "base")
    report = demo.refused("import", "demo/1.0", "-", stdin=text)
    assert all(words in report for words in ("demo/link.py: a symbolic link", "demo/blob: a binary", "--keep-going"))
    assert "left out demo/link.py" in demo.run("import", "demo/1.0", "-", "--keep-going", stdin=text)
    assert package(demo) == DEMO | {"demo/core.py": TRIPLED}


def test_keep_going_writes_the_rest_and_exits_1(demo):
    files = [demo.write("bad.patch", diff("demo/core.py", "a\n", "b\n")), "absent.patch", demo.write("good.patch", FIX)]
    report = demo.json("import", "demo/1.0", *files, "--keep-going", status=1)
    assert [Path(problem["patch"]).name for problem in report["failed"]] == ["bad.patch", "absent.patch"]
    assert demo.listing().read_text() == "good.patch\n"


def test_squash(demo, tmp_path):
    folder = history(tmp_path / "clone", DEMO, {"demo/core.py": TRIPLED, "demo/x.py": "x = 1\n"}, {"demo/x.py": None})
    demo.run("import", "demo/1.0", "-", "--squash", "--name", "one", stdin=output(folder, "log", "-p", "base.."))
    assert demo.listing().read_text() == "one.patch\n"
    assert demo.patch("one").read_text().startswith("Description: Change 1\n * Change 2\nAuthor: Ada")
    assert package(demo) == DEMO | {"demo/core.py": TRIPLED}


@pytest.mark.parametrize(
    "versions",
    [[TRIPLED], [CORE + "X = 1\n"], ["import os\n" + CORE], [CORE.replace("*= 2", "*= 9"), TRIPLED]],
    ids=["edit", "append", "prepend", "two commits"],
)
def test_a_change_that_the_release_has_gets_one_line(user, tmp_path, versions):
    folder = history(tmp_path / "clone", DEMO, *({"demo/core.py": text} for text in versions))
    mail = user.pin(files=DEMO | {"demo/core.py": versions[-1]}).write(
        "m", output(folder, "format-patch", "--stdout", "base")
    )
    (line,) = user.refused("import", "demo/1.0", mail).splitlines()
    assert "already" in line
    other = user.write("new.patch", diff("demo/new.py", None, "x = 1\n"))
    assert "the release has this change already" in user.run("import", "demo/1.0", mail, other)
    assert user.listing().read_text() == "new.patch\n"


@pytest.mark.parametrize("form", ["--oneline", "--format=medium"])
def test_a_log_with_a_graph_keeps_every_commit(demo, tmp_path, form):
    commits = {"demo/core.py": TRIPLED}, {"demo/new.py": "x = 1\n"}
    log = output(history(tmp_path / "repository", DEMO, *commits), "log", "-p", "--graph", form, "base..")
    demo.run("import", "demo/1.0", demo.write("log.txt", log))
    assert demo.result() == TRIPLED
    assert "+x = 1" in demo.patch("change-2").read_text()


def test_diffs_with_different_margins_are_refused(demo):
    parts = {"> ": FIX, "    ": diff("demo/new.py", "", "x = 1\n")}
    text = "".join(margin + line for margin, part in parts.items() for line in part.splitlines(keepends=True))
    assert "different ways" in demo.refused("import", "demo/1.0", demo.write("pasted.diff", text))
