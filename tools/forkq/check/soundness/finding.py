"""What a soundness check reports."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forkq.base.tree import Edit, File


@dataclass(frozen=True)
class Finding:
    """*kind* and *subject* say what is wrong without saying where, so findings compare across releases.

    One that is not *certain* may come from loose type annotations. ``check`` leaves it out. It is evidence only when
    the same patch did not have it on another release, which is what ``refresh`` asks.
    """

    kind: str
    subject: str
    path: str
    line: int
    message: str
    text: str = ""  # the source line
    depends_on: str | None = None  # the module that should have provided the subject
    warning: bool = False
    certain: bool = True

    def relies_on(self, path: str) -> bool:
        stem = "/" + path.removesuffix(".py").removesuffix("/__init__")
        return self.depends_on is not None and stem.endswith("/" + self.depends_on.replace(".", "/"))


def beyond(stock: Sequence[Finding], findings: Sequence[Finding], edit: Edit) -> Iterator[Finding]:
    """The *findings* in a patched file, less one for each that upstream's file has, on the same line if possible."""
    old_lines, new_lines = ((file or File(b"")).lines for file in (edit.before, edit.after))
    excused = Counter((finding.kind, finding.subject) for finding in stock)
    old_texts = {old_lines[finding.line - 1] for finding in stock}
    for finding in sorted(findings, key=lambda finding: new_lines[finding.line - 1] not in old_texts):
        excused[finding.kind, finding.subject] -= 1
        if excused[finding.kind, finding.subject] < 0:
            yield finding
