"""What a soundness check reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """*kind* and *subject* say what is wrong without saying where, so findings compare across releases."""

    kind: str
    subject: str
    path: str
    line: int
    message: str
    text: str = ""  # the source line
    depends_on: str | None = None  # the module that should have provided the subject
    warning: bool = False

    def relies_on(self, path: str) -> bool:
        stem = "/" + path.removesuffix(".py").removesuffix("/__init__")
        return self.depends_on is not None and stem.endswith("/" + self.depends_on.replace(".", "/"))
