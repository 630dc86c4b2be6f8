"""The tool's only exception type, and the problems that validation collects."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*")


def redact(text: str) -> str:
    """Remove user names, passwords and signed query strings from every URL in *text*."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, and where. A warning does not fail a command."""

    message: str
    patch: str | None = None
    path: str | None = None
    hunk: int | None = None
    line: int | None = None
    expected: str | None = None
    found: str | None = None
    hint: str | None = None
    warning: bool = False

    def __str__(self) -> str:
        path = f"{self.path}:{self.line}" if self.path and self.line else self.path
        parts = ["warning" if self.warning else None, self.patch, path, self.hunk and f"hunk {self.hunk}", self.message]
        lines = [": ".join(part for part in parts if part)]
        if self.expected is not None:
            lines += [f"  expected: {self.expected}", f"  found:    {self.found}"]
        if self.hint:
            lines.append(f"  {self.hint}")
        return "\n".join(lines)


class ForkqError(Exception):
    """Input was refused. *message* names the cause and *hint* the next step."""

    status = 1  # the command's exit status

    def __init__(self, message: str, hint: str | None = None, problems: Iterable[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.problems = list(problems)
        if hint:  # for the traceback of a program that does not catch it
            self.add_note(redact(hint))

    def as_problems(self, patch: str | None = None) -> list[Problem]:
        return self.problems or [Problem(self.message, patch=patch, hint=self.hint)]


def failures(problems: Iterable[Problem]) -> list[Problem]:
    return [problem for problem in problems if not problem.warning]


def count(number: int, noun: str) -> str:
    """``1 patch``, ``2 patches``."""
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"
