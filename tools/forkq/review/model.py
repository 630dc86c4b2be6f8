"""What a review says, before it is given a format."""

from dataclasses import dataclass, field
from typing import Any

from forkq.patch import Hunk


@dataclass
class Excerpt:
    """A diff to show. *kind* is ``patch``, ``interdiff`` (its lines are a patch's) or ``upstream``."""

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
    def text(self) -> str:
        """Only a patch's own hunks have numbers: elsewhere they are noise."""
        if self.kind == "patch":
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
    """*status* is None without ``--against``; else added, removed, changed or unchanged."""

    name: str
    summary: str
    description: str
    files: list[FileSummary]
    excerpts: list[Excerpt]
    status: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> str:
        return f"+{sum(file.added for file in self.files)} -{sum(file.removed for file in self.files)}"

    @property
    def verdict(self) -> str:
        marked = any(excerpt.kind == "upstream" for excerpt in self.excerpts)
        return (self.status or "") + (", upstream changed its functions" if marked else "")


@dataclass
class Review:
    series: str
    patches: list[PatchReview]
    against: str | None = None
    notes: list[str] = field(default_factory=list)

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
        return {"series": self.series, "against": self.against, "notes": self.notes, "patches": patches}
