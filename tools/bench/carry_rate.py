"""How many file diffs of public patch queues forkq carries to later releases, beside git.

Every result of forkq's own rules is compared with the maintainers' version, where the manifest names one.
"""

import argparse
import gc
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.corpus import MANIFEST, Corpus, Entry
from forkq.base import syntax
from forkq.base.errors import ForkqError
from forkq.base.git import NewCommit, Repository
from forkq.base.text import decode, encode
from forkq.base.tree import Edit, File, Overlay, Tree, changes_of
from forkq.merge.files import Carried
from forkq.merge.outline import shape
from forkq.patch import edits_between, write_patch
from forkq.queue.apply import Stack, Step
from forkq.refresh.carry import CarriedPatch, Carrier

CARRIED = ("clean", "merged", "resolved", "upstream")


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    unflagged: list[str] = field(default_factory=list)
    comparisons: Counter[str] = field(default_factory=Counter)


def git_counts(git: Repository, edits: Sequence[Edit], old: Tree, new: Tree) -> tuple[int, str, list[str]]:
    """How many of *edits* ``git apply`` carries from *old* to *new*; the tree of git's merge, and its conflicts."""
    paths = {path for edit in edits for path in (edit.source, edit.path)}
    base: dict[str, File | None] = {edit.source: edit.before for edit in edits if edit.before}
    theirs = {path: new.get(path) for path in paths}
    if any(path not in new for path in base):  # give git's rename detection its candidates
        theirs |= {path: new[path] for path in new if path not in old and not new[path].binary}
    root, mine = git.write_commits([NewCommit("base", base.items()), NewCommit("mine", changes_of(edits).items())])
    (upstream,) = git.write_commits([NewCommit("theirs", theirs.items())], root)
    git.run("read-tree", upstream)
    applied = sum(
        not git.call("apply", "--cached", "--check", stdin=encode(write_patch("", [e]))).returncode for e in edits
    )
    merge = git.call(
        "-c",
        "merge.directoryRenames=false",
        "merge-tree",
        "--write-tree",
        "--name-only",
        "--no-messages",
        upstream,
        mine,
    )
    tree, *conflicts = decode(merge.stdout).splitlines()
    return applied, tree, conflicts


def broken_by_git(ours: Carrier, count: int, git: Repository, tree: str, conflicts: Sequence[str]) -> int:
    """How many files of the last *count* patches git merges into *tree* without a conflict, and fail the checks.

    Git's file is checked in place of forkq's where forkq stopped. Where forkq carried one, git's counts as sound.
    """
    files = [file for patch in ours.patches[-count:] for file in patch.files]
    stopped = [f for f in files if f.status not in CARRIED and {f.path, f.edit.path}.isdisjoint(conflicts)]
    paths = {f.path for f in stopped if f.theirs and f.edit.after and sum(o.path == f.path for o in files) == 1}
    if not paths:
        return 0
    by_git = {path: File(next(git.blobs([f"{tree}:{path}"]))) for path in paths}
    carrier = Carrier(ours.old, Stack(ours.new.upstream), {})
    for number, earlier in enumerate(ours.patches, -len(ours.patches)):
        patch = carrier.merge(earlier.step)
        for index, file in enumerate(patch.files if number >= -count else ()):
            if file.path in by_git:
                patch.files[index] = Carried(file.edit, file.path, "merged", {file.path: by_git[file.path]})
                patch.changes[file.path] = by_git[file.path]
        carrier.push(patch)
    carrier.judge()
    return sum(f.status == "broken" and f.path in by_git for patch in carrier.patches[-count:] for f in patch.files)


def agreement(ours: Edit | None, theirs: Edit | None) -> str:
    """How two changes of one file compare."""
    if not (ours and theirs and ours.after and theirs.after):
        return "same" if ours == theirs else "different"
    trees = [syntax.parse(edit.after.data) if edit.after else None for edit in (ours, theirs)]
    if ours.after == theirs.after or (trees[0] and shape(trees[0]) == shape(trees[1])):
        return "same"
    return "same but for order" if _words(ours) == _words(theirs) else "different"


def _words(edit: Edit) -> dict[str, int]:
    before, after = (
        Counter(re.findall(r"\w+", re.sub(r"#.*", "", decode(f.data) if f else ""))) for f in (edit.before, edit.after)
    )
    after.subtract(before)
    return {word: times for word, times in after.items() if times}


def compare_rules(
    corpus: Corpus,
    entry: Entry,
    target: Entry,
    patches: list[CarriedPatch],
    before: Tree,
    tally: Tally,
    show: Path | None,
) -> None:
    resolved = [file for patch in patches for file in patch.files if file.status == "resolved"]
    wanted = None
    if resolved and "maintainers" in target:
        try:
            wanted = {
                e.path: e
                for step in corpus.load(entry, target["version"], target["maintainers"])[1]
                for e in step.edits
            }
        except ForkqError:
            tally.comparisons["their version does not apply"] += len(resolved)
    elif resolved:
        tally.comparisons["no version of theirs"] += len(resolved)
    ours = {e.path: e for e in edits_between(before, {p: f for patch in patches for p, f in patch.changes.items()})}
    for file in resolved:
        paths = [path for path in file.changes if path in ours]
        verdicts = [agreement(ours[path], wanted.get(path)) for path in paths] if wanted is not None else []
        verdict = max(verdicts, key=["same", "same but for order", "different"].index, default="unknown")
        tally.comparisons[verdict] += wanted is not None
        if show:
            sides = {
                "patch": [file.edit],
                "forkq": [ours[p] for p in paths],
                "maintainers": [wanted[p] for p in paths if wanted and p in wanted],
            }
            text = "".join(write_patch(f"=== {side} {file.rules}", edits) for side, edits in sides.items())
            _show(show, f"resolved {verdict}", entry, target, file.path, text)


def measure(
    corpus: Corpus,
    entry: Entry,
    old: Stack,
    steps: list[Step],
    target: Entry,
    git: Repository,
    tally: Tally,
    show: Path | None,
) -> None:
    upstream = corpus.release(entry["engine"], target["version"])
    carrier = Carrier([old], Stack(upstream), {})
    before = Overlay(upstream.tree)
    for step in old.steps:
        if step is steps[0]:
            before.changes = dict(carrier.new.tree.changes)
        carrier.push(carrier.merge(step))
    carrier.judge()
    patches = carrier.patches[-len(steps) :]
    files = [file for patch in patches for file in patch.files]
    edits = [edit for step in steps for edit in step.edits]
    applied, tree, conflicts = git_counts(git, edits, old.upstream.tree, before)
    tally.counts.update(file.status for file in files)
    tally.counts.update({"files": len(files), "git apply": applied, "git three-way": len(files) - len(conflicts)})
    unsound = broken_by_git(carrier, len(steps), git, tree, conflicts)
    tally.counts["git three-way, checked"] += len(files) - len(conflicts) - unsound
    tally.counts["proposals"] += sum(file.status not in CARRIED and file.proposal is not None for file in files)
    flagged = [problem.path or "" for patch in patches for problem in patch.problems]
    for path in target.get("git_merge_broken", ()):
        tally.counts["git broken"] += 1
        tally.unflagged += [] if any(other.endswith(path) for other in flagged) else [f"{entry['path']}: {path}"]
    compare_rules(corpus, entry, target, patches, before, tally, show)
    for patch, file in ((p, f) for p in patches for f in p.files if f.status not in CARRIED):
        problems = "".join(f"{problem}\n" for problem in patch.problems if problem.path == file.path)
        text = write_patch(f"{problems}=== patch", [file.edit]) + f"=== proposal\n{patch.proposals.get(file.path)}"
        _show(show, f"{file.status}{' proposal' * bool(file.proposal)}", entry, target, file.path, text)


def _show(folder: Path | None, label: str, entry: Entry, target: Entry, path: str, text: str) -> None:
    name = f"{label} {entry['base']} {target['version']} {Path(entry['path']).stem} {path[-40:]}"
    if folder:
        (folder / re.sub(r"[^\w.]+", "-", f"{name}.txt")).write_bytes(encode(text))


def report(tallies: dict[str, Tally]) -> None:
    rows = [
        "git apply",
        "git three-way",
        "git three-way, checked",
        "forkq",
        *CARRIED,
        "broken",
        "conflict",
        "proposals",
    ]
    print(
        "| File diffs carried | " + " | ".join(f"{name} (of {t.counts['files']})" for name, t in tallies.items()) + " |"
    )
    print("|---" * (len(tallies) + 1) + "|")
    for row in rows:
        numbers = [
            (sum(t.counts[s] for s in CARRIED) if row == "forkq" else t.counts[row], t.counts["files"])
            for t in tallies.values()
        ]
        label = row if row in rows[:4] else f"  {row}"
        print(f"| {label} | " + " | ".join(f"{n} ({n / max(total, 1):.1%})" for n, total in numbers) + " |")
    for name, tally in tallies.items():
        broken = tally.counts["git broken"]
        print(
            f"\n{name}: flagged {broken - len(tally.unflagged)} of the {broken} files that git merges into broken code"
        )
        print(*(f"  not flagged: {file}\n" for file in tally.unflagged), end="")
        print(f"{name}: own rules against the maintainers' version: {dict(+tally.comparisons)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="a folder with a clone of each repository, at OWNER/NAME")
    parser.add_argument("--manifest", type=Path, default=MANIFEST)
    parser.add_argument("--show", type=Path, metavar="DIR", help="write each `resolved` file, stop and proposal here")
    options = parser.parse_args()
    gc.disable()  # as the command does
    corpus = Corpus(options.manifest, options.clones)
    tallies: dict[str, Tally] = {}
    imported: Counter[str] = Counter()
    if options.show:
        options.show.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        git = Repository.create(Path(scratch))
        for entry in sorted(corpus.entries(), key=lambda entry: (entry["engine"], entry["base"])):
            old, steps = corpus.load(entry, entry["base"], f"{entry['commit']}:{entry['path']}")
            imported[entry["kind"]] += 1
            gc.collect(1)
            for name, target in entry.get("targets", {}).items() if steps else ():
                measure(corpus, entry, old, steps, target, git, tallies.setdefault(name, Tally()), options.show)
    print(f"Imported and applied fuzz-free: {imported['patch']} patches, {imported['script']} scripts\n")
    report(tallies)


if __name__ == "__main__":
    try:
        main()
    except (ForkqError, OSError) as error:
        sys.exit(f"error: {error}\n{getattr(error, 'hint', None) or ''}")
