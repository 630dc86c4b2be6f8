"""What a refresh does to a series' disabled patches and to its profiles."""

from forkq.base.errors import ForkqError
from forkq.check.subsets import Subsets
from forkq.patch import edits_between
from forkq.queue import Series, Writes
from forkq.queue.apply import Stack, Step
from forkq.queue.profiles import find_patch, profiles_path, read_profiles
from forkq.refresh.carry import Carrier


def new_series_writes(source: Series, target: Series, carrier: Carrier, notes: list[str], *, whole: bool) -> Writes:
    """The carried patches as the series *target*. With the *whole* of *source*, its disabled patches come too.

    One that does not carry stops nothing: it is copied as it is, and *notes* say so.
    """
    texts = {patch.name: patch.text for patch in carrier.patches if patch.text}
    if not (whole and source.disabled):
        return target.exact_writes(list(texts), texts, like=source)
    stored = source.interleaving(carrier.new.upstream, list(texts), texts, _carried_disabled(source, carrier))
    files = target.exact_writes(list(texts), stored, like=source)
    for name in source.disabled:
        if name in stored:
            notes.append(f"{name} is carried, unchecked, and stays disabled.")
        else:
            files[target.patch_folder / name] = (source.patch_folder / name).read_bytes()
            notes.append(f"{name} stays disabled. It does not carry to {target.name}, so it is copied as it is.")
    return files


def _carried_disabled(source: Series, carrier: Carrier) -> list[Step]:
    """Each disabled patch that merges, on top of the patches before it."""
    old = source.stacked(carrier.old[0].upstream, source.patches())
    carried = {step.name: step for step in carrier.new.steps}
    all_of_them, steps = Carrier([old], Stack(carrier.new.upstream), carrier.kernels), []
    for step in old.steps:
        if step.name in carried:
            all_of_them.push(all_of_them.merge(step, carried[step.name].edits))
        elif step.name in source.disabled and not (patch := all_of_them.merge(step)).conflicts:
            if edits := edits_between(all_of_them.new.tree, patch.changes):
                steps.append(Step(step.patch, edits, []))
            all_of_them.push(patch)
    return steps


def broken_profiles(source: Series, carrier: Carrier) -> list[str]:
    """Notes on the profiles that *source* offers, and that the carried series would not."""
    try:
        profiles = [profile for profile in read_profiles(source).values() if not profile.missing_from(source)]
    except ForkqError as error:
        return [f"The profiles were not checked: {problem}" for problem in error.as_problems()]
    stuck = {patch.name for patch in carrier.patches if patch.status in ("conflict", "broken")}
    dropped = set(source.listing.names) - {step.name for step in carrier.new.steps} - stuck
    subsets = Subsets(carrier.new, carrier.kernels) if profiles and not stuck else None
    notes = []
    for profile in profiles:
        names = profile.names_in(source)
        if names & stuck:
            notes.append(f"The profile {profile.name} waits for {', '.join(sorted(names & stuck))}.")
        elif gone := [text for text in profile.patches if find_patch(text, dropped)]:
            notes.append(
                f"The profile {profile.name} is broken: the new series lacks {', '.join(gone)}. "
                f"If the release does without it, list it under `optional` in {profiles_path(source)}."
            )
        elif subsets:
            problems = subsets.unmet(names) or subsets.unsound(names)
            notes += (f"The profile {profile.name} is broken: {problem}" for problem in problems)
    return notes
