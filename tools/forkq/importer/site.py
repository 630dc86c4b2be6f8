"""Capturing an installation that was edited by any means."""

from pathlib import Path

from forkq.base.errors import ForkqError, count
from forkq.base.tree import Changes, File, is_litter
from forkq.importer.draft import Draft
from forkq.merge.lines import Conflict, merge_lines
from forkq.outputs.install.locate import locate_in
from forkq.patch import edits_between
from forkq.patch.header import Header
from forkq.queue.apply import Stack


def capture_site(folder: Path, notes: list[str], stack: Stack) -> Draft:
    """How the installation in *folder* differs from upstream, beyond what the series does already."""
    upstream, pin = stack.upstream, stack.upstream.pin
    installation = locate_in(folder, pin.name.upstream, pin.package)
    if installation is None:
        raise ForkqError(f"{folder} holds no {pin.package}", "Give the site-packages folder of the installation.")
    if installation.version and installation.version.public != pin.name.version.public:
        other = f"{pin.name.upstream}/{installation.version}"
        raise ForkqError(f"{folder} holds {other}, not {pin.name}", f"Import into {other}, then `forkq refresh`.")
    site = installation.tree(pin.source_prefix)
    manifest = installation.manifest()
    patched = {pin.source_prefix + path for path in manifest.files} if manifest else set()
    shipped = {path for path in upstream.tree if upstream.built and upstream.in_package(path)}
    missing = [path for path in shipped if path not in site and path in stack.tree and path.endswith(".py")]
    lacks_root = f"{pin.package_path}/__init__.py" in missing
    if missing and (not installation.dist_info or lacks_root or len(missing) > max(3, len(shipped) // 20)):
        raise ForkqError(
            f"{folder} is not a whole installation: it lacks {count(len(missing), 'file')}, such as {min(missing)}",
            "For a folder of replacement files, use --overlay. To capture removals, copy the dist-info folder too.",
        )
    changes: Changes = {}
    for path in sorted({*site, *shipped}):
        if path.startswith(f"{upstream.kernels_path}/") or (path.endswith(".so") and path in upstream.tree):
            continue
        found, stock, ours = stack.adopted(path, site.get(path)), upstream.tree.get(path), stack.tree.get(path)
        if found == ours or (found == stock and path not in patched):
            continue
        if is_litter(path) and not ours:
            notes.append(f"left out {path}: a backup or cache")
        elif any(file and file.binary for file in (found, ours)):
            notes.append(f"left out {path}: a binary file")
        else:
            changes[path] = found if ours == stock or path in patched else on_top(path, stock, ours, found)
            notes += [f"{path} is missing there, so the patch removes it"] * (found is None)
    if not (edits := edits_between(stack.tree, changes)):
        raise ForkqError(f"{folder} has no changes that {pin.name} lacks; no patch was added", "Check the folder.")
    return Draft("site-changes", Header(f"Changes captured from an installed {pin.name.upstream}"), edits)


def on_top(path: str, stock: File | None, ours: File | None, found: File | None) -> File | None:
    """*found*, an edited copy of a file that the series patches too, with the series' edits if it lacks them."""
    if ours and found:
        merge = merge_lines(stock.lines if stock else [], found.lines, ours.lines)
        if not merge.conflicts:
            return File.of(merge.lines(), ours.mode)
        if all(line in c.mine for c in merge.conflicts for line in c.theirs if line not in c.base):
            return File.of(
                (line for part in merge.parts for line in (part.mine if isinstance(part, Conflict) else part)),
                ours.mode,
            )
    raise ForkqError(
        f"the imported copy and the series change the same lines of {path} in different ways",
        "Capture it into an empty series of another queue, and merge the two patches in a checkout.",
    )
