"""Generated queues for ``bench.tool``. It runs this as a process of its own, so that its own memory stays small."""

import random
import shutil
import sys
import zipfile
from pathlib import Path

import tomli_w

from forkq.base import syntax
from forkq.base.text import indentation
from forkq.base.tree import Edit, File
from forkq.check import subsets_of
from forkq.patch import write_patch
from forkq.patch.header import Header
from forkq.queue import Queue, Series
from forkq.queue.apply import Stack
from forkq.queue.pinning import Origin, make_pin, start_series
from forkq.queue.profiles import profiles_path
from forkq.upstream.pin import SeriesName


def _pinned(queue: Queue, name: str, *wheels: Path) -> Series:
    return start_series(queue, make_pin(SeriesName.parse(name), Origin(tuple(map(str, wheels))), queue.root))


def _add_patches(series: Series, groups: list[list[str]], edits_per_file: int) -> None:
    """One patch for each group of paths. It adds statements at random places in their functions."""
    stack: Stack = series.applied()
    chance = random.Random(0)
    texts = {}
    for number, paths in enumerate(groups):
        edits = []
        for path in paths:
            file = stack.tree[path]
            module = syntax.parse(file.data)
            functions = (
                (node for _, node in syntax.definitions(module) if isinstance(node, syntax.Function)) if module else ()
            )
            places = sorted({syntax.first_line(s) - 1 for function in functions for s in function.body[1:]})
            lines = list(file.lines)
            for place in sorted(chance.sample(places, min(edits_per_file, len(places))), reverse=True):
                lines.insert(place, f"{indentation(lines[place])}patched_{number} = {place}\n")
            edits.append(Edit(path, file, File.of(lines, file.mode), path))
        name = f"generated-{number}.patch"
        texts[name] = write_patch(str(Header("Generated", author="forkq")), edits)
        stack.push_text(name, texts[name])
    series.queue.commit(series.writes(list(texts), texts))


def on_vllm(folder: Path, old: str, new: str) -> None:
    """Ten patches over 50 of the files of 500 lines or more that upstream changed between *old* and *new*."""
    queue = Queue.create(folder)
    series, target = _pinned(queue, old), _pinned(queue, new)
    before, after = series.applied().tree, target.applied().tree
    changed = [
        p for p in sorted(before) if p.endswith(".py") and len(before[p].lines) >= 500 and before[p] != after.get(p)
    ]
    paths = random.Random(0).sample([path for path in changed if b"\n    def " in before[path].data], 50)
    _add_patches(series, [paths[start::10] for start in range(10)], 3)


def _wheel(folder: Path, version: str, files: int, length: int) -> Path:
    """Each file has *length* functions. Release 2 puts a line above each file, and changes every tenth function."""
    path = folder / f"big-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for number in range(files):
            factors = [int(version) if i % 10 == 0 else 1 for i in range(length)]
            functions = (
                f"def f{i}(x):\n    y = x + {i}\n    z = y * {k}\n    w = z - {i}\n    return w\n\n\n"
                for i, k in enumerate(factors)
            )
            wheel.writestr(f"big/m{number}.py", "import os\n" * (version == "2") + "".join(functions))
        wheel.writestr(f"big-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: big\nVersion: {version}\n")
        wheel.writestr(f"big-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    return path


def at_scale(folder: Path, patches: int, files: int = 500, length: int = 30) -> None:
    """*patches* one-file patches, spread over the package's *files*."""
    queue = Queue.create(folder)
    series = _pinned(queue, "big/1", _wheel(folder, "1", files, length))
    _pinned(queue, "big/2", _wheel(folder, "2", files, length))
    _add_patches(series, [[f"big/m{number % files}.py"] for number in range(patches)], 1)


def add_profiles(queue: Queue, name: str, number: int) -> None:
    """*number* profiles, each of a random half of the series' patches and what those need."""
    series, chance = queue.series(name), random.Random(0)
    names, subsets = series.listing.names, subsets_of(series)
    halves = (subsets.completed(chance.sample(names, len(names) // 2)) for _ in range(number))
    profiles = {f"profile-{index}": {"patches": sorted(half)} for index, half in enumerate(halves)}
    (queue.root / profiles_path(series)).write_text(tomli_w.dumps(profiles))


def with_profiles(folder: Path, release: str) -> None:
    """100 patches that share 25 of *release*'s files of 500 lines or more, without profiles and with 20."""
    series = _pinned(Queue.create(folder / "plain"), release)
    tree = series.applied().tree
    large = [
        p for p in sorted(tree) if p.endswith(".py") and len(tree[p].lines) >= 500 and b"\n    def " in tree[p].data
    ]
    _add_patches(series, [[path] for path in random.Random(0).sample(large, 25) * 4], 1)
    shutil.copytree(folder / "plain", folder / "profiles")
    add_profiles(Queue(folder / "profiles"), release, 20)


if __name__ == "__main__":
    scratch, old_release, new_release = sys.argv[1:]
    on_vllm(Path(scratch, "vllm"), old_release, new_release)
    with_profiles(Path(scratch), new_release)
    for size in (100, 1000):
        at_scale(Path(scratch, str(size)), size)
    at_scale(Path(scratch, "one-file"), 500, files=1, length=643)  # 4,500 lines
