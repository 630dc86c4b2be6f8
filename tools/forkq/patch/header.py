"""The DEP-3 header above a diff, and the commit message that stands for it in a checkout."""

import re
import textwrap
from dataclasses import dataclass, replace

NAME_TRAILER = "Patch-Name"
_FIELD = re.compile(r"([A-Za-z][A-Za-z0-9-]*):[ \t]*(.*)")
_TRAILER = re.compile(rf"{_FIELD.pattern}|\(cherry picked from .*")
_KNOWN = re.compile(
    r"description|subject|author|from|date|origin|forwarded|bug(-\w+)?|last-update|applied-upstream|patch-name"
    r"|requires|(reviewed|acked|signed-off|co-authored)-by",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"\S@\S")


@dataclass(frozen=True)
class Header:
    summary: str = ""
    body: str = ""
    author: str = ""
    fields: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Header":
        """Read a header. Free text counts as description, as DEP-3 says."""
        description: list[str] = []
        free: list[str] = []
        fields: list[tuple[str, str]] = []
        current = None
        for line in (line.rstrip() for line in text.split("\n")):
            if line == "---" or line.startswith("Index: "):
                break
            match = _FIELD.fullmatch(line)
            if match and _KNOWN.fullmatch(match[1]) and not (any(free) and _is_prose(match)):
                current = match[1].lower()
                if current in ("description", "subject"):
                    description.append(match[2])
                else:
                    fields.append((match[1], match[2]))
            elif current in ("description", "subject") and line[:1] in (" ", "\t"):
                description.append("" if line[1:] == "." else line[1:])
            elif current and line[:1] in (" ", "\t"):
                fields[-1] = (fields[-1][0], f"{fields[-1][1]} {line.strip()}")
            elif not re.match(r"From [0-9a-f]{40} ", line):
                current = None
                free.append(line)
        return cls._of_prose([*description, "", *free])._with_fields(fields)

    @classmethod
    def from_message(cls, message: str, author: str = "") -> "Header":
        """Read a commit message. As with git's trailers, header fields end a paragraph or make up a whole one."""
        summary, _, rest = "\n".join(line.rstrip() for line in message.strip().split("\n")).partition("\n")
        fields: list[tuple[str, str]] = []
        prose = [summary]
        for paragraph in rest.split("\n\n"):
            lines = paragraph.strip("\n").split("\n")
            start = max((i + 1 for i, line in enumerate(lines) if not _TRAILER.fullmatch(line)), default=0)
            for index, line in enumerate(lines):
                match = _FIELD.fullmatch(line)
                if match and _is_field(match, in_trailers=index >= start, after_prose=start > 0):
                    fields.append((match[1], match[2]))
                else:
                    prose.append(line)
            prose.append("")
        return replace(cls._of_prose(prose), author=author)._with_fields(fields)

    @classmethod
    def _of_prose(cls, lines: list[str]) -> "Header":
        summary, _, body = "\n".join(lines).strip().partition("\n")
        return cls(summary, re.sub(r"\n{3,}", "\n\n", textwrap.dedent(body)).strip("\n"))

    def _with_fields(self, fields: list[tuple[str, str]]) -> "Header":
        authors = [field for field in fields if field[0].lower() in ("author", "from")]
        if authors:
            fields.remove(authors[0])
        return replace(self, author=authors[0][1] if authors else self.author, fields=(*self.fields, *fields))

    def field(self, name: str) -> str | None:
        return next((value for key, value in self.fields if key.lower() == name.lower()), None)

    def without(self, name: str) -> "Header":
        return replace(self, fields=tuple(field for field in self.fields if field[0].lower() != name.lower()))

    @property
    def missing(self) -> list[str]:
        """The fields that every patch should have and this one lacks."""
        present = {
            "Description": self.summary,
            "Author or Origin": self.author or self.field("Origin"),
            "Forwarded": self.field("Forwarded"),
        }
        return [name for name, value in present.items() if not value]

    def message(self, patch_name: str) -> str:
        trailers = "".join(f"{key}: {value}\n" for key, value in (*self.fields, (NAME_TRAILER, patch_name)))
        return "\n\n".join(filter(None, (self.summary or patch_name, self.body, trailers)))

    def __str__(self) -> str:
        lines = [f"Description: {self.summary}"]
        lines += (f" {line or '.'}" for line in self.body.split("\n") if self.body)
        if self.author:
            lines.append(f"Author: {self.author}")
        lines += (f"{key}: {value}" for key, value in self.fields)
        if self.field("Forwarded") is None:
            lines.append("Forwarded: no")
        # GNU patch also finds diffs that are indented, so quote the lines that would start one.
        quoted = (
            re.sub(r"^(\s+)(?=@@ -\d|diff --git |(---|\+\+\+|\*\*\*) \S|Index:|Prereq:)", r"\1> ", s) for s in lines
        )
        return "\n".join(quoted) + "\n---\n"


def _is_prose(match: re.Match[str]) -> bool:
    """Whether a line only happens to start with ``From:``: an author has a mail address."""
    return match[1].lower() == "from" and not _ADDRESS.search(match[2])


def _is_field(match: re.Match[str], *, in_trailers: bool, after_prose: bool) -> bool:
    """Whether a line of a commit message that reads ``Key: value`` is a header field."""
    key = match[1].lower()
    if key in ("author", "from"):
        return not after_prose and not _is_prose(match)
    known = _KNOWN.fullmatch(key) and key not in ("description", "subject")
    return key == NAME_TRAILER.lower() or bool(known and in_trailers)
