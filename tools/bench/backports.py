"""Tries the hunks between two releases, one at a time, on an older release: ``import --3way`` beside ``git apply -3``.

A hunk is taken if it merges without a conflict. The soundness checks do not run: git has none, and one hunk of a
commit often needs the others. A taken hunk counts as misplaced if it changes other functions than it did upstream.
Functions are compared by qualified name, so read those that are listed: their class may only have been renamed.
"""

import argparse
import ast
import random
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from forkq.base.tree import File, write_file
from forkq.patch import FileDiff, Hunk, Patch, make_hunks, placement
from forkq.queue.apply import Stack
from forkq.queue.pinning import Origin, make_pin
from forkq.refresh.rebuilt import RebuiltCarrier, rebuild_step
from forkq.upstream import Upstream
from forkq.upstream.fetch import open_upstream
from forkq.upstream.pin import SeriesName


def by_git(path: str, base: File, after: File, older: File, *, blobs: bool) -> File | None:
    with tempfile.TemporaryDirectory() as folder:

        def git(*arguments: str, text: bytes = b"") -> subprocess.CompletedProcess[bytes]:
            return subprocess.run(["git", "-C", folder, *arguments], input=text, capture_output=True)

        git("init", "--template=")
        write_file(Path(folder, path), base)
        git("add", path)
        write_file(Path(folder, path), after)
        text = git("diff").stdout
        write_file(Path(folder, path), older)
        git("add", path)
        if not blobs:
            git("prune")
        return None if git("apply", "-3", text=text).returncode else File(Path(folder, path).read_bytes())


def by_forkq(path: str, hunk: Hunk, older: Upstream, base: Upstream | None) -> File | None:
    step = rebuild_step(
        Stack(base or older), Patch("hunk", "", "", (FileDiff(path, path, (hunk,)),)), [path] if base else []
    )
    carrier = RebuiltCarrier([Stack(base or older)], Stack(older), {})
    patch = carrier.merge(step)
    return None if patch.conflicts else patch.changes.get(path, older.tree[path])


@lru_cache(maxsize=8)
def statements(file: File) -> Counter[tuple[str, str]] | None:
    """Each line of code, with the functions and classes around it; None if the file does not parse."""
    try:
        nodes = ast.walk(ast.parse(file.data))
    except SyntaxError:
        return None
    owners = [""] * (len(file.lines) + 1)
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for number in range(node.lineno, (node.end_lineno or 0) + 1):
                owners[number] += f".{node.name}"
    code = ((owner, line.strip()) for owner, line in zip(owners[1:], file.lines, strict=True))
    return Counter((owner, line) for owner, line in code if line and not line.startswith("#"))


def is_misplaced(base: File, after: File, older: File, result: File) -> bool:
    before, wanted, start, found = map(statements, (base, after, older, result))
    if before is None or wanted is None or start is None or found is None:
        return found is None
    changed = [{owner for owner, _ in (a - b) + (b - a)} for a, b in ((before, wanted), (start, found))]
    return not changed[1] <= changed[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs=3, metavar="SERIES", help="the older release, the base and the newer one")
    parser.add_argument("--hunks", type=int, default=300, help="the size of the sample")
    options = parser.parse_args()
    pins = (make_pin(SeriesName.parse(name), Origin(), Path.cwd()) for name in options.releases)
    older, base, newer = (open_upstream(pin, Path.cwd()) for pin in pins)
    shared = (p for p in sorted(base.tree) if p.endswith(".py") and p in newer.tree and p in older.tree)
    paths = [path for path in shared if older.tree[path] != base.tree[path] != newer.tree[path]]
    hunks = [(path, hunk) for path in paths for hunk in make_hunks(base.tree[path].lines, newer.tree[path].lines)]
    random.Random(0).shuffle(hunks)
    tried, taken, misplaced = 0, Counter[str](), Counter[str]()
    for path, hunk in hunks:
        before, start, hunk = base.tree[path], older.tree[path], replace(hunk, new_index=hunk.old_index)
        after = File.of(placement.splice(before.lines, [hunk]))
        if statements(after) is None:  # it needs another hunk even to parse
            continue
        results = {
            "git apply -3, with the base": by_git(path, before, after, start, blobs=True),
            "import --3way, with the base": by_forkq(path, hunk, older, base),
            "git apply -3, hunks alone": by_git(path, before, after, start, blobs=False),
            "import --3way, hunks alone": by_forkq(path, hunk, older, None),
        }
        wrong = {result: is_misplaced(before, after, start, result) for result in set(results.values()) if result}
        for name, result in results.items():
            taken[name] += result is not None
            if result and wrong[result]:
                misplaced[name] += 1
                print(f"misplaced by {name}: {path} {hunk.numbers}", flush=True)
        tried += 1
        if tried % 50 == 0 or tried == options.hunks:
            print(f"{tried} of {len(hunks)} hunks, in files that differ in all three releases")
            for name, number in taken.items():
                print(f"  {name:30} {number:5} taken {misplaced[name]:3} misplaced", flush=True)
        if tried == options.hunks:
            break


if __name__ == "__main__":
    main()
