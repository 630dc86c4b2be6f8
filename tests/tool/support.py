"""Tiny distributions, and a user who drives forkq through its command line."""

import base64
import difflib
import hashlib
import json
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

from click.testing import CliRunner

from forkq.cli import forkq

ROOT = Path(__file__).parents[2]
AWKWARD = Path(__file__).with_name("awkward")
CORE = (AWKWARD / "base/demo/core.py").read_text()
DEMO = {"demo/__init__.py": "", "demo/core.py": CORE}
HEADER = "Description: Change something\n Because.\nAuthor: Ada <ada@example.com>\nForwarded: no\n---\n"


def code(text):
    return textwrap.dedent(text).lstrip("\n")


def make_wheel(folder, version="1.0", files=DEMO, name="demo", tag="py3-none-any", metadata=""):
    info = f"{name}-{version}.dist-info"
    members = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}\nAbout.\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag.split('-', tag.count('-') - 2)[-1]}\n",
    }
    members = {path: data if isinstance(data, bytes) else data.encode() for path, data in members.items()}
    digests = {path: base64.urlsafe_b64encode(hashlib.sha256(data).digest()) for path, data in members.items()}
    record = "".join(f"{path},sha256={digests[path].decode().rstrip('=')},{len(members[path])}\n" for path in members)
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in {**members, f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}.items():
            archive.writestr(zipfile.ZipInfo(path, (2026, 1, 1, 0, 0, 0)), data, zipfile.ZIP_DEFLATED)
    return wheel


def diff(path, before, after, context=3):
    """A diff made without forkq. None stands for no file."""
    sides = [(text or "").splitlines(keepends=True) for text in (before, after)]
    names = ["/dev/null" if text is None else f"{side}/{path}" for side, text in (("a", before), ("b", after))]
    lines = difflib.unified_diff(*sides, *names, n=context)
    return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)


def snapshot(folder):
    """Every file's bytes and mode, and every folder."""
    return {
        path.relative_to(folder).as_posix(): (path.read_bytes(), path.stat().st_mode) if path.is_file() else None
        for path in folder.rglob("*")
    }


def git(folder, *arguments):
    identity = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, text=True
    ).stdout


def command_line(*arguments):
    return [sys.executable, "-m", "forkq", *map(str, arguments)]


def invoke(*arguments, status=0, stdin=None):
    """Run forkq in this process and give all that it printed. A traceback fails the test."""
    result = CliRunner().invoke(forkq, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert status is None or result.exit_code == status, result.output
    return result


class User:
    """Works on one queue, in which `demo/1.0` is the usual series."""

    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "queue"
        self.wheels = folder / "wheels"
        self.run("init")

    def run(self, *arguments, **options):
        return invoke("-C", self.root, *arguments, **options).output

    def json(self, *arguments, **options):
        return json.loads(invoke("-C", self.root, *arguments, "--json", **options).stdout)

    def refused(self, *arguments, **options):
        """The output of a command that must exit 1 and change nothing."""
        before = snapshot(self.root)
        output = self.run(*arguments, status=1, **options)
        assert snapshot(self.root) == before
        return output

    def pin(self, version="1.0", files=DEMO, *options, **wheel):
        self.run("pin", f"demo/{version}", "--wheel", make_wheel(self.wheels, version, files, **wheel), *options)
        return self

    def patch(self, name, version="1.0"):
        return self.root / f"diffs/demo/{version}/{name}.patch"

    def listing(self, version="1.0"):
        return self.root / f"series/demo/{version}/series"

    def add(self, name, text, version="1.0", header=HEADER, options=""):
        """Put a patch in the series by hand."""
        self.patch(name, version).parent.mkdir(parents=True, exist_ok=True)
        self.patch(name, version).write_bytes(text if isinstance(text, bytes) else (header + text).encode())
        with self.listing(version).open("a") as listing:
            listing.write(f"{name}.patch{options}\n")

    def change(self, name, after, before=CORE, path="demo/core.py", version="1.0"):
        self.add(name, diff(path, before, after), version)

    def kernel(self, name, text):
        path = self.root / "kernels" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def write(self, name, content):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def build(self, version="1.0", *options):
        return Path(self.json("wheels", f"demo/{version}", *options)["wheels"][0]["path"])

    def result(self, path="demo/core.py", version="1.0"):
        """A file of the built wheel."""
        with zipfile.ZipFile(self.build(version, "--out", self.folder / "out")) as wheel:
            return wheel.read(path).decode() if path in wheel.namelist() else None

    def checkout(self, version="1.0"):
        return Path(self.json("checkout", f"demo/{version}")["checkout"])
