"""Plant one statement in each of many real functions, carry it to a later release, and see where it arrives.

``python -m bench.planted_edits vllm/0.28.0 vllm/0.35.0`` takes both releases from the shipped queue.
"""

import argparse
import ast
import gc
import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from forkq.base import syntax
from forkq.base.text import indentation
from forkq.base.tree import Edit, File, Tree
from forkq.merge.files import carry_edit
from forkq.merge.release import Release
from forkq.queue import Queue
from forkq.upstream.archive import identical_paths
from forkq.upstream.fetch import open_upstream

MARK = "planted_by_the_benchmark()"
PER_FILE = 4


def plant(file: File, function: syntax.Function, choose: random.Random) -> File | None:
    """*file* with the mark above one statement of *function*, at any depth."""
    statement = choose.choice([*syntax.statements(function.body[1:]), function.body[-1]])
    lines, at = list(file.lines), syntax.first_line(statement) - 1
    lines.insert(at, f"{indentation(lines[at])}{MARK}\n")
    planted = File.of(lines)
    return planted if syntax.parse(planted.data) and statement.lineno > function.lineno else None


def _holders(file: File) -> list[str]:
    """The functions that call the mark, found without the merge's help."""
    module = ast.parse(file.data)
    functions = ((name, node) for name, node in syntax.definitions(module) if isinstance(node, syntax.Function))
    lines = [number for number, line in enumerate(file.lines, 1) if MARK in line]
    return [name for name, node in functions for line in lines if node.lineno <= line <= syntax.last_line(node)]


def outcomes(old: Tree, new: Tree, seed: int = 0) -> Iterator[tuple[str, str]]:
    """`arrived`, `stopped` or `misplaced`, with the function. Only files that upstream changed or moved are used."""
    choose, same = random.Random(seed), identical_paths(old, new)
    release = Release(old, new, same)
    paths = [path for path in sorted(old) if path.endswith(".py") and path not in same]
    for path in choose.sample(paths, len(paths)):
        module = syntax.parse(old[path].data)
        functions = (
            [pair for pair in syntax.definitions(module) if isinstance(pair[1], syntax.Function)] if module else []
        )
        for name, function in choose.sample(functions, min(PER_FILE, len(functions))):
            assert isinstance(function, syntax.Function)
            if not (planted := plant(old[path], function, choose)) or _holders(planted) != [name]:
                continue
            carried = carry_edit(Edit(path, old[path], planted, path), release)
            found = [(at, holder) for at, file in carried.changes.items() if file for holder in _holders(file)]
            stayed = path in new and name in dict(syntax.definitions(ast.parse(new[path].data)))
            right = [holder for _, holder in found] == [name] and (found[0][0] == path or not stayed)
            yield "stopped" if carried.status == "conflict" else "arrived" if right else "misplaced", f"{path}: {name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs=2)
    parser.add_argument("--functions", type=int, default=1000)
    options = parser.parse_args()
    gc.set_threshold(500_000)
    old, new = (open_upstream(Queue.bundled().series(name).pin, Path.cwd()).tree for name in options.series)
    counts: Counter[str] = Counter()
    for _, (outcome, where) in zip(range(options.functions), outcomes(old, new), strict=False):
        counts[outcome] += 1
        print(*[f"misplaced: {where}\n"] * (outcome == "misplaced"), end="")
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("arrived", "stopped", "misplaced")))
    sys.exit(bool(counts["misplaced"]))


if __name__ == "__main__":
    main()
