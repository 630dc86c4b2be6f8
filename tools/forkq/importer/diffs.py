"""Reading diffs, mailboxes and logs as people really save them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from forkq.base.errors import ForkqError, Problem, count
from forkq.base.tree import Changes, Edit, changes_of
from forkq.importer.applying import AlreadyUpstream, DoesNotApply, apply_diffs, unapplied
from forkq.importer.bases import Bases
from forkq.importer.draft import Draft
from forkq.importer.messages import commit_id, is_from_log, read_header, split_messages
from forkq.importer.order import oldest_first
from forkq.importer.parsing import Parsed, parse_commit
from forkq.importer.selection import Omissions, select
from forkq.patch.rebuilding import Unplaced
from forkq.queue.apply import Stack

STANDARD_INPUT = "standard input"


def read_diffs(
    label: str,
    text: str,
    notes: list[str],
    stack: Stack,
    *,
    drop_native: bool,
    failed: list[Problem] | None = None,
    bases: Bases | None = None,
    known: Bases | None = None,
) -> Iterator[Draft]:
    """A draft for each commit in *text*, made against *stack* as it is when that draft is asked for.

    With a list *failed*, it keeps going: the problems of a commit go there, and links and binaries are left out.
    With *bases*, a draft is made against its own base instead. Without, *known* bases only check where hunks went.
    """
    allowed = Omissions(native=drop_native, unsupported=failed is not None)
    messages = _commits(label, text, notes, stack, allowed)
    several = len(messages) > 1
    imported = present = 0
    for number, message in enumerate(messages, 1):
        name = f"{label}, commit {number}" if several else label
        try:
            parsed, edits, unplaced = _read(name, message, stack, notes, allowed, bases)
            if edits and known and not bases:
                known.refuse_look_alikes(parsed, stack)
        except AlreadyUpstream as error:
            notes.append(error.message)
            present += 1
            continue
        except ForkqError as error:
            if several and not imported and _release_has(messages, stack, allowed):
                raise AlreadyUpstream(label, stack) from None
            if failed is None:
                raise
            failed += error.as_problems(name)
            continue
        if edits or unplaced or (edits is not None and not several):
            header = read_header(parsed.patch.preamble)
            name_from = header.summary if several or label == STANDARD_INPUT else PurePath(label).name
            imported += 1
            yield Draft(name_from, header, edits or [], commit_id(message), unplaced)
        elif several:
            notes.append(f"left out commit {number}, which changes nothing that the pin ships")
    if present and not imported and not failed:
        raise AlreadyUpstream(label, stack)


def _commits(label: str, text: str, notes: list[str], stack: Stack, allowed: Omissions) -> list[str]:
    """The texts of the commits that have a diff, oldest first."""
    messages = split_messages(text, notes)
    with_diff = [message for message in messages if re.search(r"^(@@|diff --git) ", message, re.MULTILINE)]
    if len(messages) > len(with_diff) > 0:
        notes.append(f"left out {count(len(messages) - len(with_diff), 'message')} without a diff")
        messages = with_diff
    if len(messages) == 1 or not is_from_log(messages[0]):
        return messages
    ordered = oldest_first(label, messages, lambda order: _attempt(order, stack, allowed))
    if ordered != messages:
        notes.append("took the commits of `git log` from the oldest to the newest")
    return ordered


def _read(
    name: str, message: str, stack: Stack, notes: list[str], allowed: Omissions, bases: Bases | None = None
) -> tuple[Parsed, list[Edit] | None, dict[str, list[Unplaced]]]:
    """One commit and its edits; None if all its files are left out. Text is repaired only if it fails as it is."""
    first_error = reading = None
    for repair in (False, True):
        own: list[str] = []
        try:
            if parsed := parse_commit(name, message, stack, own, repair=repair):
                files = select(parsed, stack, own, allowed)
                reading = reading or (parsed, files, list(own))
                edits = apply_diffs(parsed, files, stack, own) if files else None
                if bases and files and (bases.named or parsed.base_blobs):  # the true base shows more than context
                    reading = parsed, files, own
                    break
                notes += own
                return parsed, edits, {}
        except DoesNotApply as error:
            first_error = first_error or error
        except ForkqError as error:
            if bases and first_error:
                break
            raise first_error or error from None
    if bases and reading:
        parsed, files, own = reading
        step = bases.step(parsed, files, stack, own)
        notes += own
        return parsed, step.edits, step.unplaced
    assert first_error  # a repaired text is parsed, or it raises
    raise first_error


def _attempt(messages: Sequence[str], stack: Stack, allowed: Omissions) -> tuple[int, Changes]:
    """How many of *messages* fail on *stack* in this order, and what the others change."""
    trial, failed, allowed = stack.branch(), 0, replace(allowed, paths=set())
    for message in messages:
        try:
            trial.tree.changes.update(changes_of(_read("", message, trial, [], allowed)[1] or []))
        except ForkqError:
            failed += 1
    return failed, trial.tree.net_changes()


def _release_has(messages: Sequence[str], stack: Stack, allowed: Omissions) -> bool:
    """Whether all the commits can be taken off the release. One alone may not: a later one may rewrite its lines."""
    release: Stack | None = Stack(stack.upstream)
    undone, allowed = False, replace(allowed, paths=set())
    try:
        for message in reversed(messages):
            parsed = release and parse_commit("", message, release, [], repair=True)
            if release and parsed and (files := select(parsed, release, [], allowed)):
                release, undone = unapplied(parsed, files, release), True
    except ForkqError:
        return False
    return undone and release is not None
