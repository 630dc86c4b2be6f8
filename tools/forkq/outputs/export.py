"""Writing a checkout's commits back as patches and series."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from forkq.base.errors import ForkqError
from forkq.base.git import Commit
from forkq.base.text import encode
from forkq.base.tree import Changes, is_inside, is_litter
from forkq.outputs.checkout import Checkout, commit_text
from forkq.patch import Patch, edits_between
from forkq.patch.header import NAME_TRAILER, Header
from forkq.queue import Series, patch_name
from forkq.queue.apply import Stack, respell
from forkq.upstream.fetch import open_upstream

_NAME_BYTES = 200  # the longest name that a series file may list


@dataclass
class Exported:
    patches: dict[str, str] = field(default_factory=dict)  # name to added, changed, unchanged or removed
    notices: list[str] = field(default_factory=list)


def export(series: Series, folder: Path, *, force: bool = False) -> Exported:
    if not Checkout.exists(folder):
        raise ForkqError(f"{folder} is not a forkq checkout", f"Run `forkq checkout {series.name}` first.")
    with Checkout.open(folder) as checkout:
        checkout.require_of(series)
        checkout.require_committed("Commit them, or put them aside with `git stash`.")
        result = Exported(notices=[f"left out {path}, which git does not track" for path in checkout.untracked()])
        old = {patch.name: patch for patch in (series.read()[0] if force else series.patches())}
        texts = _patch_texts(series, checkout, old, result)
        stored = series.numbered(list(texts), texts)
        texts = {name: stored[name] for name in texts}
        if texts != {name: patch.text for name, patch in old.items()} or list(texts) != list(old):
            if not force and series.digest() != checkout.state.queue:
                raise ForkqError(
                    f"{series.name} changed in the queue after it was checked out, and exporting would undo that",
                    "Check out into another folder and cherry-pick your commits there; or add --force.",
                )
            if not force:
                _require_deliberate_removal(checkout, old, texts)
            series.queue.commit(series.exact_writes(list(texts), stored))
        checkout.mark_exported(series.queue.lookup(series.name).digest())
    for name, text in texts.items():
        result.patches[name] = "added" if name not in old else "unchanged" if text == old[name].text else "changed"
    result.patches |= {name: "removed" for name in old if name not in texts}
    return result


def _require_deliberate_removal(checkout: Checkout, old: Collection[str], new: Collection[str]) -> None:
    """Refuse to delete patches where the checkout looks as if it was only moved to another commit."""
    removed, branch = [name for name in old if name not in new], checkout.branch()
    if not removed:
        return
    if branch is None:
        cause = "HEAD is detached"
    elif not new or (branch != "main" and len(removed) == len(old)):
        cause = f"the branch {branch} has none of the patches"
    else:
        return
    raise ForkqError(
        f"{cause} in {checkout.folder}, so exporting would delete {', '.join(removed)}",
        f"The last export or checkout was commit {checkout.state.head[:12]}. Go back to it, or add --force to delete.",
    )


def _patch_texts(series: Series, checkout: Checkout, old: dict[str, Patch], result: Exported) -> dict[str, str]:
    commits = checkout.git.log(checkout.state.base)
    _require_linear(commits, checkout)
    changes = checkout.git.changes([commit.id for commit in commits])
    stack = Stack(open_upstream(series.pin, series.queue.root))
    texts = {}
    for commit, name in zip(commits, _names(commits, changes, old, series.disabled), strict=True):
        litter = [path for path in changes[commit.id] if is_litter(path) and path not in stack.tree]
        result.notices += (f"left out {path}, a backup or cache" for path in litter)
        edits = edits_between(stack.tree, {path: f for path, f in changes[commit.id].items() if path not in litter})
        if not edits:
            result.notices.append(f"left out commit {commit.id[:12]}, which changes nothing")
            continue
        previous = old.get(name)
        texts[name] = respell(previous, _preamble(commit, name, previous), stack, edits)
        stack.push_text(name, texts[name])
    stack.require("the commits cannot be exported")
    return texts


def _require_linear(commits: Sequence[Commit], checkout: Checkout) -> None:
    parent = checkout.state.base
    for commit in commits:
        if commit.parents != [parent]:
            cause = "is a merge" if len(commit.parents) > 1 else "does not build on upstream's commit"
            hint = "Make the history one line of commits on top of the tag `upstream`, with `git rebase upstream`."
            raise ForkqError(f"commit {commit.id[:12]} {cause}", hint)
        if re.match(r"(fixup|squash|amend)! ", commit.message):
            raise ForkqError(f"commit {commit.id[:12]} is a fixup", "Run `git rebase -i --autosquash upstream`.")
        parent = commit.id


def _names(
    commits: Sequence[Commit], changes: dict[str, Changes], old: dict[str, Patch], disabled: Collection[str]
) -> list[str]:
    """A commit's trailer names its patch. Without one, it takes over a patch that it evidently was, or a new name."""
    headers = [Header.from_message(commit.message) for commit in commits]
    names: dict[int, str] = {}
    unclaimed = dict(old)
    taken = set()
    for index, header in enumerate(headers):
        if name := header.field(NAME_TRAILER):
            if not is_inside(name) or re.search(r"\s|^[#-]", name):
                raise ForkqError(f"{NAME_TRAILER}: {name!r} is not a file name", "Reword that commit.")
            name = name if name in old or name.endswith(".patch") else f"{name}.patch"
            if len(encode(name)) > _NAME_BYTES:
                raise ForkqError(
                    f"{NAME_TRAILER}: {name[:40]}… is over {_NAME_BYTES} bytes long", "Reword that commit."
                )
            if name not in taken:
                names[index] = name
                taken.add(name)
                unclaimed.pop(name, None)
    for index, header in enumerate(headers):
        if index not in names:
            alike = [name for name, patch in unclaimed.items() if patch.header.summary == header.summary]
            alike += (name for name, patch in unclaimed.items() if _is_reworded(patch, changes[commits[index].id]))
            names[index] = alike[0] if alike else patch_name(header.summary, {*taken, *old, *disabled})
            taken.add(names[index])
            unclaimed.pop(names[index], None)
    return [names[index] for index in range(len(commits))]


def _is_reworded(patch: Patch, changes: Changes) -> bool:
    """Whether a commit that touches just the files of *patch* still has the lines that it adds."""
    if changes.keys() != {diff.path for diff in patch.files}:
        return False
    added = [(line, changes[diff.path]) for diff in patch.files for line in diff.signed("+")]
    return bool(added) and all(file and line in file.lines for line, file in added)


def _preamble(commit: Commit, name: str, previous: Patch | None) -> str:
    header = Header.from_message(commit.message, commit.author).without(NAME_TRAILER)
    if previous and header == Header.from_message(*commit_text(name, previous.header)).without(NAME_TRAILER):
        return previous.preamble
    if previous and NAME_TRAILER not in commit.message:  # reworded from scratch: the other fields still hold
        header = replace(header, fields=header.fields or previous.header.fields)
    return str(header)
