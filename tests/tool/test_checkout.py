"""`checkout` and `export`."""

import os
import shutil
import subprocess

import pytest

from tests.tool.support import CORE, DEMO, HEADER, diff, git, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")


def commit(folder, message, **files):
    for name, text in files.items():
        (folder / f"demo/{name}.py").write_text(text)
    git(folder, "add", "-A")
    git(folder, "commit", "-m", message)


def statuses(user):
    return {patch["name"]: patch["status"] for patch in user.json("export", "demo/1.0")["patches"]}


def test_a_commit_becomes_a_patch_with_a_header(demo):
    commit(demo.checkout(), "Triple the total\n\nTwo is too few.\n\nReally.\n\nForwarded: not-needed", core=TRIPLED)
    assert statuses(demo) == {"triple-the-total.patch": "added"}
    assert demo.patch("triple-the-total").read_text().split("@@")[0] == (
        "Description: Triple the total\n Two is too few.\n .\n Really.\nAuthor: Ada <ada@example.com>\n"
        "Forwarded: not-needed\n---\ndiff --git a/demo/core.py b/demo/core.py\n--- a/demo/core.py\n+++ b/demo/core.py\n"
    )
    assert demo.result() == TRIPLED


def test_the_engine_can_run_from_it(user):
    folder = user.pin(files=DEMO | {"demo/_C.so": b"\0ELF"}).checkout()
    assert git(folder, "ls-files").split() == ["demo/__init__.py", "demo/core.py"]
    assert git(folder, "status", "--porcelain") == ""
    assert (folder / "demo/_C.so").read_bytes() == b"\0ELF"
    assert (folder / "demo/forkq_kernels").resolve() == user.root / "kernels"
    assert (folder / "demo-1.0.dist-info/METADATA").is_file()


def test_an_untouched_patch_changes_only_in_its_numbers(demo):
    demo.change("first", "import os\n" + CORE)
    odd = "Free text, and an odd context.\n\n" + diff("demo/core.py", "import os\n" + CORE, "import os\n" + TRIPLED, 2)
    demo.add("second", odd, header="")
    demo.listing().write_text("# the head\n\nfirst.patch  # why\n# above\nsecond.patch\n")
    before = snapshot(demo.root / "diffs"), demo.listing().read_text()
    folder = demo.checkout()
    assert set(statuses(demo).values()) == {"unchanged"}
    assert (snapshot(demo.root / "diffs"), demo.listing().read_text()) == before
    git(folder, "rebase", "--onto", "upstream", "HEAD~1")
    assert statuses(demo) == {"second.patch": "changed", "first.patch": "removed"}
    assert demo.patch("second").read_text() == odd.replace("@@ -9,5 +9,5", "@@ -8,5 +8,5")
    assert demo.listing().read_text() == "# the head\n\n# why\n# above\nsecond.patch\n"


def test_the_users_git_configuration_changes_nothing(demo, tmp_path, monkeypatch):
    folder = demo.checkout()
    commit(folder, "Triple", core=TRIPLED)
    statuses(demo)
    expected = demo.patch("triple").read_bytes()
    settings = "[core]\nautocrlf=true\nhooksPath=/nowhere\n[diff]\nnoprefix=true\ncontext=9\n[commit]\ngpgsign=true\n"
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(demo.write("gitconfig", settings)))
    monkeypatch.setenv("GIT_DIR", str(tmp_path))
    demo.run("checkout", "demo/1.0", tmp_path / "other")
    demo.run("export", "demo/1.0", tmp_path / "other")
    assert demo.patch("triple").read_bytes() == expected
    assert (tmp_path / "other/demo/core.py").read_bytes() == TRIPLED.encode()


def test_rewording_keeps_the_name_and_the_other_fields(demo):
    demo.add("mine", diff("demo/core.py", CORE, TRIPLED), header=HEADER.replace(": no", ": yes"))
    git(demo.checkout(), "commit", "--amend", "-m", "Say it better")
    assert statuses(demo) == {"mine.patch": "changed"}
    assert (
        demo.patch("mine")
        .read_text()
        .startswith("Description: Say it better\nAuthor: Ada <ada@example.com>\nForwarded: yes")
    )


def test_unexported_work_is_never_overwritten(demo):
    folder = demo.checkout()
    (folder / "demo/core.py").write_text(TRIPLED)
    assert "uncommitted" in demo.run("checkout", "demo/1.0", status=1)
    assert "uncommitted" in demo.run("export", "demo/1.0", status=1)
    commit(folder, "Triple")
    assert "not exported" in demo.run("checkout", "demo/1.0", status=1)
    assert (folder / "demo/core.py").read_text() == TRIPLED
    assert "not a forkq checkout" in demo.run("checkout", "demo/1.0", demo.wheels, status=1)


def test_a_checkout_follows_the_queue_and_a_stale_one_cannot_undo_it(demo):
    folder = demo.checkout()
    demo.change("theirs", TRIPLED)
    assert "would undo" in demo.run("export", "demo/1.0", status=1)
    assert demo.checkout() == folder
    assert (folder / "demo/core.py").read_text() == TRIPLED
    assert git(folder, "status", "--porcelain") == ""
    assert statuses(demo) == {"theirs.patch": "unchanged"}


@pytest.mark.parametrize(
    ("path", "content", "message", "cause"),
    [
        ("demo/blob.bin", b"\0\1", "Add", "binary file"),
        ("tests/test_x.py", b"x = 1\n", "Add", "does not ship"),
        ("demo/x.py", b"x = 1\n", "fixup! Add", "--autosquash"),
        ("demo/x.py", b"x = 1\n", "Add\n\nPatch-Name: ../../x.patch", "not a file name"),
    ],
)
def test_what_cannot_be_exported(demo, path, content, message, cause):
    folder = demo.checkout()
    (folder / path).parent.mkdir(exist_ok=True)
    (folder / path).write_bytes(content)
    commit(folder, message)
    assert cause in demo.run("export", "demo/1.0", status=1)
    assert demo.listing().read_text() == ""


@pytest.mark.skipif(not shutil.which("quilt"), reason="needs quilt")
def test_quilt_and_git_give_the_same_files(user, tmp_path):
    files = DEMO | {"demo/empty.py": "", "demo/gone.py": "x = 1\n", "demo/fill.py": "", "demo/tail.py": "a = 1"}
    folder = user.pin(files=files).checkout()
    git(folder, "mv", "demo/core.py", "demo/kern.py")
    git(folder, "rm", "demo/gone.py", "demo/empty.py")
    (folder / "demo/__init__.py").chmod(0o755)
    message = "Do it all\n\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b"
    commit(folder, message, kern=TRIPLED, fill="x = 1\n", tail="a = 2", new="", **{"späce d": "y = '\x0c'\r\n"})
    commit(folder, "Empty one", fill="")
    statuses(user)
    expected = {name: file for name, file in snapshot(folder / "demo").items() if "forkq_kernels" not in name}
    quilt = {"QUILT_PATCHES": str(user.patch("x").parent), "QUILT_SERIES": str(user.listing())}
    patches = [user.patch("do-it-all"), user.patch("empty-one")]
    for name, command in (
        ("quilt", ["quilt", "--quiltrc=-", "push", "-a", "--fuzz=0"]),
        ("git", ["git", "apply", *patches]),
    ):
        (tmp_path / name / "demo").mkdir(parents=True)
        for path, text in files.items():
            (tmp_path / name / path).write_text(text)
        subprocess.run(command, cwd=tmp_path / name, env=os.environ | quilt, check=True)
        assert snapshot(tmp_path / name / "demo") == expected, name
