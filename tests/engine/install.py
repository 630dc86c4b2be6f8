"""Builds a series' wheel with the forkq command, and installs wheels into folders that later runs reuse."""

import contextlib
import fcntl
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import zlib


def call(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(done.args)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build_wheel(queue, series, out):
    """Returns forkq's report: ``path`` is the patched wheel and ``upstream`` the stock one."""
    forkq = shlex.split(os.environ["FORKQ"]) if os.environ.get("FORKQ") else [sys.executable, "-m", "forkq"]
    (report,) = json.loads(call(*forkq, "-C", queue, "wheels", series, "--out", out, "--json"))["wheels"]
    return report


@contextlib.contextmanager
def installed(wheel, python, cache, owner):
    """Yields a folder that holds ``wheel``. It replaces the earlier ones of ``owner`` that no run is using.

    A wheel's name holds a digest of its inputs, so the name is the key. Each run holds a shared lock on the folders
    it uses, and changes ``cache`` only under an exclusive one.
    """
    prefix = hashlib.sha256(owner.encode()).hexdigest()[:8]
    folder = cache / f"{prefix}-{wheel.stem}"
    cache.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as in_use:
        with locked(cache, fcntl.LOCK_EX):
            if not folder.is_dir():
                install(wheel, python, folder)
            in_use.enter_context(locked(folder, fcntl.LOCK_SH))
            for old in cache.glob(f"{prefix}-*"):
                with contextlib.suppress(BlockingIOError), locked(old, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(old.rename(vacant(cache)))
        yield folder


@contextlib.contextmanager
def locked(folder, mode):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def vacant(cache):
    """A path for half-made and half-removed folders, so that an interrupted run leaves none under a real name."""
    shutil.rmtree(cache / "partial", ignore_errors=True)
    return cache / "partial"


def install(wheel, python, folder):
    siblings = sorted(folder.parent.glob("*-*"), key=lambda path: path.stat().st_mtime)
    partial = vacant(folder.parent)
    options = ["--quiet", "--no-deps", "--no-index", "--no-cache", "--python", python, "--target", partial]
    call(sys.executable, "-m", "uv", "pip", "install", *options, wheel)
    # Python trusts bytecode by its source's size and time. With a checksum for a time, the bytecode of another
    # build of the same release is valid for exactly the files that are the same.
    for source in partial.rglob("*.py"):
        checksum = zlib.crc32(source.read_bytes()) >> 1
        os.utime(source, (checksum, checksum))
    for sibling in siblings:
        for bytecode in sibling.rglob("__pycache__"):
            copy = partial / bytecode.relative_to(sibling)
            if copy.parent.is_dir():
                with contextlib.suppress(shutil.Error):  # a run that uses the sibling is writing there
                    shutil.copytree(bytecode, copy, dirs_exist_ok=True)
    partial.rename(folder)
