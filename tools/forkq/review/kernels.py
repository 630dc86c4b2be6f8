"""The adapters and kernels behind each patch, and how they changed."""

from collections.abc import Sequence

from forkq.base.tree import File, Tree
from forkq.check.soundness import modules_of
from forkq.check.soundness.reach import Reach
from forkq.patch import make_hunks
from forkq.queue.apply import Stack
from forkq.review.model import Excerpt, Review

Reached = dict[str, list[str]]  # for each patch, paths in the queue


def reached_by_patches(stack: Stack, kernels: Tree) -> Reached:
    folder = stack.upstream.kernels_path
    reach = Reach(modules_of(stack, kernels), folder)
    return {
        step.name: sorted(f"kernels{path.removeprefix(folder)}" for path in reach.of_step(step)) for step in stack.steps
    }


def show_kernel_changes(review: Review, old: Tree, new: Tree, reached: Sequence[Reached]) -> None:
    """Add to *review* the changes from the kernels *old* to *new* that a patch reaches on either side.

    No import leads to a data file, so the changes of all those are shown.
    """
    changed = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    if not changed:
        return
    review.notes.insert(0, f"kernels/ changed too: {', '.join(changed)}.")
    for patch in review.patches:
        paths = {path for side in reached for path in side.get(patch.name, ())}
        patch.changed_kernels = [f"kernels/{name}" for name in changed if f"kernels/{name}" in paths]
    shown = {path for patch in review.patches for path in patch.changed_kernels}
    for name in changed:
        before, after = (side.get(name, File(b"")) for side in (old, new))
        wanted = f"kernels/{name}" in shown or not (name.endswith(".py") or before.binary or after.binary)
        if wanted and (hunks := make_hunks(before.lines, after.lines)):
            review.kernel_changes.append(Excerpt("kernel", f"kernels/{name}", hunks))
