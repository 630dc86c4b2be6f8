"""Every command that writes, killed at each write, on a full disk, on a read-only one, and beside another forkq."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.tool.support import AWKWARD, CORE, DEMO, command_line, diff, git, invoke, make_wheel, snapshot

TRIPLED = CORE.replace("*= 2", "*= 3")


class Killed(BaseException):
    pass


class Fault:
    """From the write numbered *at* on, nothing reaches the disk. A killed process cannot clean up either."""

    active = None

    def __init__(self, kind, at):
        self.kind, self.left, self.struck = kind, at, False

    @classmethod
    def audit(cls, event, arguments):
        if not (fault := cls.active):
            return
        grows = event == "os.mkdir" or (event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT)
        if event == "os.mkdir" and os.path.isdir(arguments[0]):  # noqa: PTH112
            return
        if grows or (fault.kind != "full" and event in ("os.rename", "os.remove", "os.rmdir", "subprocess.Popen")):
            fault.left -= 1
            if fault.left < 0:
                fault.struck = True
                number = errno.ENOSPC if fault.kind == "full" else errno.EROFS
                raise Killed if fault.kind == "kill" else OSError(number, os.strerror(number), arguments[0])

    def run(self, *arguments):
        Fault.active = self
        try:
            with suppress(Killed):
                result = invoke(*arguments, status=None)
                assert (
                    not self.struck
                    or result.exit_code == 0
                    or "nothing is lost" in result.output
                    or self.kind != "full"
                )
        finally:
            Fault.active = None


sys.addaudithook(Fault.audit)


def prepare(name, user, site):
    """The command to interrupt, after what it needs."""
    user.change("triple", TRIPLED)
    make_wheel(
        user.wheels, "2.0", DEMO | {"demo/core.py": CORE.replace("*= 2", "*= 5") if name in STOPPED else "#\n" + CORE}
    )
    if name in ("upgrade", "revert"):
        user.run("apply", "--site", site)
        user.change("new", "x = 1\n", None, "demo/sub/new.py")
    elif name in ("export", "update"):
        (user.checkout() / "demo/__init__.py").write_text("x = 1\n" * (name == "export"))
        git(user.root / "checkouts/demo/1.0", "commit", "--allow-empty", "-am", "More") if name == "export" else None
        user.change("new", "x = 1\n", None, "demo/new.py") if name == "update" else None
    elif name == "renumber":
        user.patch("triple").write_text(user.patch("triple").read_text().replace("-7,7 +7,7", "-3,7 +3,7"))
    elif name in STOPPED[1:]:
        user.run("refresh", "demo/1.0", "--to", "2.0", status=3)
        (user.root / "checkouts/refresh/demo/core.py").write_text(CORE.replace("*= 2", "*= 6"))
    elif name == "init":
        shutil.rmtree(user.root)
        user.root.mkdir()
    return {
        "init": ["init"],
        "pin": ["pin", "demo/2.0"],
        "import": ["import", "demo/1.0", user.write("new.patch", diff("demo/new.py", None, "x = 1\n"))],
        "wheels": ["wheels"],
        "checkout": ["checkout", "demo/1.0"],
        "update": ["checkout", "demo/1.0"],
        "export": ["export", "demo/1.0"],
        "refresh": ["refresh", "demo/1.0", "--to", "2.0"],
        "renumber": ["refresh", "demo/1.0"],
        "stop": ["refresh", "demo/1.0", "--to", "2.0"],
        "continue": ["refresh", "--continue"],
        "abort": ["refresh", "--abort"],
        "apply": ["apply", "--site", site],
        "upgrade": ["apply", "--site", site],
        "revert": ["revert", "--site", site],
    }[name]


STOPPED = ["stop", "continue", "abort"]
COMMANDS = ["init", "pin", "import", "wheels", "checkout", "update", "export", "refresh", "renumber", *STOPPED]
COMMANDS += ["apply", "upgrade", "revert"]


@pytest.mark.parametrize("kind", ["kill", "full"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_fault_at_any_write(demo, site, tmp_path, monkeypatch, name, kind):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    command = prepare(name, demo, site)
    folders = {"queue": demo.root, "site": site}

    def files(*parts):
        everything = {
            f"{key}/{path}": file for key, folder in folders.items() for path, file in snapshot(folder).items()
        }
        wanted = (
            path
            for path in everything
            if path.startswith(parts) and "/.git/" not in path and "forkq_kernels" not in path
        )
        return {path: everything[path] for path in wanted if everything[path] and not path.endswith(".zip")}

    def restore():
        for key, folder in folders.items():
            shutil.rmtree(folder)
            shutil.copytree(tmp_path / "saved" / key, folder, symlinks=True)

    for key, folder in folders.items():
        shutil.copytree(folder, tmp_path / "saved" / key, symlinks=True)
    kept = ("queue/series", "queue/diffs", "site/")
    before = files(*kept)
    demo.run(*command, status=3 if name == "stop" else 0)
    after, everything = files(*kept), files("")
    for at in itertools.count():
        restore()
        fault = Fault(kind, at)
        fault.run("-C", demo.root, *command)
        if not fault.struck:
            break
        demo.run("status", "--site", site, status=None if name == "init" else 0)
        assert files(*kept) in (before, after), f"half written after write {at}"
        if "in progress" in demo.run(*command, status=None) and name == "stop":
            demo.run("refresh", "--continue", status=3)
        assert files("") == everything, f"not finished after write {at}"
    assert at > 0 or (name, kind) == ("abort", "full")


@pytest.mark.parametrize("name", ["pin", "import", "wheels", "export", "refresh", "apply", "revert"])
def test_a_read_only_target(demo, site, name):
    command = prepare(name, demo, site)
    before = snapshot(demo.root), snapshot(site)
    Fault.active = Fault("read-only", 0)
    try:
        output = demo.run(*command, status=1)
    finally:
        Fault.active = None
    assert "Read-only file system" in output
    assert (snapshot(demo.root), snapshot(site)) == before


def test_a_journal_is_dropped_when_the_engine_was_reinstalled(demo, site, tmp_path):
    command = prepare("apply", demo, site)
    stock = snapshot(site)
    for at in itertools.count():
        Fault("kill", at).run("-C", demo.root, *command)
        if (site / "demo/core.py").read_text() == TRIPLED:
            break
        demo.run("revert", "--site", site)
    (site / "demo/core.py").write_text(CORE)
    demo.run("status", "--site", site)
    assert snapshot(site) == stock


def test_a_journal_that_came_with_a_clone_cannot_reach_outside(demo):
    precious = demo.write("precious", "x")
    (demo.root / ".forkq-committed").write_text('{"folders": [], "files": {"../precious": null}, "prune": false}')
    assert "not a journal that forkq wrote" in demo.refused("list")
    assert precious.exists()


def test_several_at_once(demo, site):
    patches = [demo.write(f"new-{letter}.patch", diff(f"demo/{letter}.py", None, "x = 1\n")) for letter in "abc"]
    commands = [["import", "demo/1.0", patch] for patch in (*patches, AWKWARD / "accept/clean.patch")]
    for batch in (commands, [["apply", "--site", site], ["wheels"]] * 2):
        running = [subprocess.Popen(command_line("-C", demo.root, *command)) for command in batch]
        assert [process.wait() for process in running] == [0] * 4
    assert len(demo.listing().read_text().split()) == 4
    assert demo.json("status", "--site", site)["installations"][0]["state"] == "patched"
    assert len(list((demo.root / "dist").iterdir())) == 1
