"""The content of a review, independent of its output format."""

from dataclasses import dataclass, field
from typing import Any

from forkq.patch import Hunk

KERNEL_CHANGES = "Changes to the adapters and kernels that the patches reach"


@dataclass
class Excerpt:
    """A diff to show. *kind* is ``patch``, ``interdiff`` (its lines are a patch's), ``upstream`` or ``kernel``."""

    kind: str
    path: str
    hunks: list[Hunk]
    function: str | None = None

    @property
    def title(self) -> str:
        if self.kind == "upstream":
            return f"Upstream changed {self.function} in {self.path}"
        return f"How the patch changed in {self.path}" if self.kind == "interdiff" else self.path

    @property
    def numbered(self) -> bool:
        """Whether its line numbers are those of a real file."""
        return self.kind in ("patch", "kernel")

    @property
    def text(self) -> str:
        if self.numbered:
            return "".join(map(str, self.hunks))
        return "".join(f"@@ {hunk.section}".rstrip() + "\n" + str(hunk).partition("\n")[2] for hunk in self.hunks)


@dataclass
class FileSummary:
    path: str
    change: str  # modified, added, removed or renamed
    added: int
    removed: int
    functions: list[str]


@dataclass
class PatchReview:
    """*status* is None without ``--against``; else added, removed, changed or unchanged. It is about the patch alone.

    *kernels* are the adapters and kernels that it reaches, by their path in the queue.
    """

    name: str
    summary: str
    description: str
    files: list[FileSummary]
    excerpts: list[Excerpt]
    status: str | None = None
    notes: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    changed_kernels: list[str] = field(default_factory=list)

    @property
    def size(self) -> str:
        return f"+{sum(file.added for file in self.files)} -{sum(file.removed for file in self.files)}"

    @property
    def verdict(self) -> str:
        marked = any(excerpt.kind == "upstream" for excerpt in self.excerpts)
        remarks = [", upstream changed its functions"] * marked + [", its kernels changed"] * bool(self.changed_kernels)
        return "".join([self.status or "", *remarks])

    @property
    def reached(self) -> list[tuple[str, list[str]]]:
        """The paths of its adapters and of its kernels, each under a heading."""
        adapters = [path for path in self.kernels if path.startswith("kernels/adapters/")]
        groups = {"Adapters": adapters, "Kernels": [path for path in self.kernels if path not in adapters]}
        return [(heading, paths) for heading, paths in groups.items() if paths]


@dataclass
class Review:
    series: str
    patches: list[PatchReview]
    against: str | None = None
    notes: list[str] = field(default_factory=list)
    kernel_changes: list[Excerpt] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.series} against {self.against}" if self.against else self.series

    @property
    def detailed(self) -> list[PatchReview]:
        """The patches about which there is more to say than one line."""
        return [patch for patch in self.patches if patch.verdict != "unchanged"]

    def as_json(self) -> dict[str, Any]:
        def excerpt(item: Excerpt) -> dict[str, Any]:
            return {"kind": item.kind, "path": item.path, "function": item.function, "diff": item.text}

        patches = [
            vars(patch) | {"files": list(map(vars, patch.files)), "excerpts": list(map(excerpt, patch.excerpts))}
            for patch in self.patches
        ]
        return vars(self) | {"patches": patches, "kernel_changes": list(map(excerpt, self.kernel_changes))}
