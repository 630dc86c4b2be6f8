"""The new release as a place to look things up: where a file or a definition of the old one went."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from functools import cached_property

from forkq.base.text import encode
from forkq.base.tree import File, Tree
from forkq.merge.outline import Source
from forkq.patch.diff import similarity

_RENAMED = 0.5  # git's threshold
_RELATED = 0.15
_PROBES = 16


class Release:
    """*old* is upstream before. *tree* is upstream after, with the patches carried so far; it changes as they are."""

    def __init__(self, old: Tree, tree: Tree, unchanged: Container[str] = ()) -> None:
        self.old, self.tree = old, tree
        self._unchanged = unchanged  # nothing can have moved into these
        self._renames: dict[str, str] = {}
        self._sources: dict[str, Source | None] = {}

    def source(self, path: str) -> Source | None:
        file = self.tree.get(path)
        known = self._sources.get(path)
        if not known or known.file != file:
            self._sources[path] = Source.read(path, file) if file else None
        return self._sources[path]

    @cached_property
    def _new_paths(self) -> list[str]:
        return [path for path in self.tree if path not in self.old]

    def renamed(self, path: str, file: File) -> str | None:
        """The new file that is most like the old *path*, whose content was *file*."""
        if self._renames.get(path) not in self.tree:
            name, suffix = path.rpartition("/")[2], path.rpartition(".")[2]
            alike = [other for other in self._new_paths if other.endswith(suffix) and other in self.tree]
            named = [
                other
                for other in alike
                if other.endswith(f"/{name}") or other.startswith(path.removesuffix(".py") + "/")
            ]
            if not (
                found := self._most_similar(file, named) or self._most_similar(file, self._sharing_lines(file, alike))
            ):
                return None
            self._renames[path] = found
        return self._renames[path]

    def namesake(self, path: str, file: File) -> str | None:
        """A new file of the same name that has kept less of it: the place to show its conflicts in."""
        name = "/" + path.rpartition("/")[2]
        return self._most_similar(file, [p for p in self._new_paths if p.endswith(name) and p in self.tree], _RELATED)

    def _most_similar(self, file: File, paths: list[str], threshold: float = _RENAMED) -> str | None:
        scores = sorted(((similarity(file, self.tree[path]), path) for path in paths), reverse=True)
        tied = len(scores) > 1 and scores[0][0] == scores[1][0]
        return scores[0][1] if scores and scores[0][0] >= threshold and not tied else None

    def _sharing_lines(self, file: File, paths: list[str]) -> list[str]:
        lines = [encode(line) for line in file.lines if len(line.strip()) > 30] or [encode(line) for line in file.lines]
        probes = lines[:: max(len(lines) // _PROBES, 1)]
        sized = (path for path in paths if len(file.data) / 2 <= len(self.tree[path].data) <= 2 * len(file.data))
        votes = Counter({path: sum(probe in self.tree[path].data for probe in probes) for path in sized})
        return [path for path, count in votes.most_common(5) if count]

    @cached_property
    def _definitions(self) -> dict[bytes, list[str]]:
        """Name to the changed files that define it. Reading them is slow, so it waits until code has moved."""
        index: dict[bytes, list[str]] = {}
        pattern = re.compile(rb"\n(?: *+(?:async def|def|class) (\w+)|(\w++)(?::[^=\n]+)? = )")
        for path in self.changed_python():
            for name in {function or variable for function, variable in pattern.findall(b"\n" + self.tree[path].data)}:
                index.setdefault(name, []).append(path)
        return index

    def changed_python(self) -> Iterator[str]:
        return (path for path in self.tree if path.endswith(".py") and path not in self._unchanged)

    def newly_defining(self, name: str, besides: str) -> list[str]:
        """The files that define *name* in this release and did not in the old one."""
        pattern = re.compile(rb"\n(?: *(?:async def|def|class) %s\b|%s(?::[^=\n]+)? = )" % (encode(name), encode(name)))
        paths = (path for path in self._definitions.get(encode(name), ()) if path != besides and path in self.tree)
        return [path for path in paths if path not in self.old or not pattern.search(b"\n" + self.old[path].data)]

    def has_parts_of(self, path: str, file: File) -> bool:
        """Whether another file newly defines one of the functions or classes of the old *path*."""
        source = Source.read(path, file)
        return any(
            self.newly_defining(i.name or "", path) for i in (source.root.children if source else ()) if i.is_definition
        )

    def took_over(self, old: Source, new: Source, name: str = "") -> bool:
        """Whether more than likeness makes *new* the home of the file *old*, or of its definition *name*."""
        if name and old.path in self.tree:  # the old module still offers it, or no other has a namesake
            return encode(name) in self.tree[old.path].data or len(self._definitions.get(encode(name), ())) == 1
        ours, theirs = ([i for i in side.root.children if not (i.is_imports or i.is_docstring)] for side in (old, new))
        names = {item.name or "" for item in ours if item.is_definition}
        kept = names & {item.name for item in theirs}
        by_name = _stem(old.path) == _stem(new.path) or any(one[0].isupper() for one in kept)  # of the file or a class
        became_package = new.path.startswith(old.path.removesuffix(".py") + "/")
        enough = 2 * len(kept) > len(names) or name[:1].isupper()
        return became_package or (by_name and enough) or all(any(map(item.means, theirs)) for item in ours)


def _stem(path: str) -> str:
    return path.removesuffix("/__init__.py").removesuffix(".py").rpartition("/")[2]
