"""A pinned release as a tree, and which of its repository's paths a patch can reach."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from forkq.base.text import encode
from forkq.base.tree import File, Tree, parents
from forkq.upstream.pin import Pin

KERNELS = "forkq_kernels"
_NAME_BYTES = 240  # file systems allow 255, and a file is first written under a longer name
_NOT_SHIPPED = re.compile(r"(^|/)(tests?|docs?|examples?|benchmarks?|scripts|docker|\.\w+)/|\.(md|rst)$")
_REQUIREMENTS = re.compile(r"(^|/)(requirements|constraints)[^/]*(/.*)?\.(txt|in)$")
_NATIVE = re.compile(
    r"\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inl|hip|rs|pyx|pxd|metal|cmake)$|(^|/)(csrc|cmake)/"
    r"|(^|/)(CMakeLists\.txt|Cargo\.(toml|lock)|Makefile|meson\.build|MANIFEST\.in|setup\w*\.(py|cfg)|pyproject\w*\.toml)$"
)


@dataclass(frozen=True)
class Obstacle:
    """Why a patch cannot touch a path."""

    kind: Literal["native", "requirements", "unshipped", "kernels", "name"]
    cause: str
    hint: str


@dataclass(frozen=True, eq=False)
class Upstream:
    """*built* says that *tree* is a wheel or an installation, which holds only part of the repository."""

    pin: Pin
    tree: Tree
    built: bool

    @property
    def kernels_path(self) -> str:
        return f"{self.pin.package_path}/{KERNELS}"

    def carrying(self, kernels: Tree) -> dict[str, File]:
        """*kernels*, at the paths that they have in this package."""
        return {f"{self.kernels_path}/{name}": file for name, file in kernels.items()}

    @cached_property
    def folders(self) -> set[str]:
        direct = {path.rpartition("/")[0] for path in self.tree}
        return {folder for path in direct for folder in (path, *parents(path))} - {""}

    def is_folder(self, path: str) -> bool:
        return path in self.folders

    def in_package(self, path: str) -> bool:
        """Whether *path* lies in one of the folders that the distribution installs."""
        prefix = self.pin.source_prefix
        top, slash, _ = path.removeprefix(prefix).partition("/")
        return path.startswith(prefix) and bool(slash) and self.is_folder(prefix + top)

    def obstacle(self, path: str, *, new: bool) -> Obstacle | None:
        """Why a patch can neither create (*new*) nor expect *path*, which the tree lacks."""
        name = self.pin.name
        if f"{path}/".startswith(f"{self.kernels_path}/"):
            return Obstacle("kernels", "this folder is a copy of the queue's kernels/", "Edit the file in kernels/.")
        if any(len(encode(part)) > _NAME_BYTES for part in path.split("/")):
            return Obstacle("name", "a name in this path is too long for the file system", "Choose a shorter name.")
        inside = self.in_package(path)
        if not self.built or (inside and new):
            return None
        local = path.removeprefix(f"{self.pin.package_path}/")
        if not inside and _REQUIREMENTS.search(path):
            hint = f"Change dependencies under [overrides] in series/{name}/pin.toml."
            return Obstacle("requirements", "the wheel holds no requirement files", hint)
        if _NATIVE.search(path) and not _NOT_SHIPPED.match(local):
            hint = f"Pin the source (`forkq pin {name} --sdist --replace`, or --git) and use `wheels --from-source`."
            return Obstacle("native", "a compiled source or build file, which the wheel does not hold", hint)
        if not inside or _NOT_SHIPPED.search(local):
            hint = (
                f"Remove this file's diff. Paths start at the root of upstream's repository: {self.pin.package_path}/…"
            )
            return Obstacle("unshipped", "the wheel does not ship this path", hint)
        return None
