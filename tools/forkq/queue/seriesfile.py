"""The quilt ``series`` file."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

from forkq.base import limits
from forkq.base.errors import Problem
from forkq.base.tree import is_inside

_OPTION = re.compile(r"-p[0-9]{1,3}|-R")


@dataclass(frozen=True)
class Entry:
    name: str
    strip: int = 1
    reverse: bool = False
    above: tuple[str, ...] = ()  # the comments and blank lines before it
    comment: str = ""
    disabled: bool = False

    def __str__(self) -> str:
        options = (f" -p{self.strip}" if self.strip != 1 else "") + (" -R" if self.reverse else "")
        return "".join(line + "\n" for line in (*self.above, self.name + options + self.comment))


@dataclass(frozen=True)
class SeriesFile:
    entries: tuple[Entry, ...] = ()
    head: tuple[str, ...] = ()
    tail: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()

    @classmethod
    def parse(cls, text: str, where: str = "series") -> "SeriesFile":
        entries: dict[str, Entry] = {}
        head: tuple[str, ...] = ()
        loose: list[str] = []
        problems = []
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text.rstrip()) if text.strip() else (), 1):
            mark = re.search(r"(?:^|(?<=\S)\s)\s*#.*", line.rstrip())
            content, comment = (line[: mark.start()], mark[0]) if mark else (line, "")
            if not content.strip():
                loose.append(line.strip())
                continue
            name, *options = _words(content)
            name = name.removeprefix("./")
            if fault := _fault(name, options, entries):
                problems.append(Problem(fault[0], path=where, line=number, hint=fault[1]))
                if len(problems) >= 20 or len(entries) >= limits.PATCHES:
                    break
                continue
            if not entries:
                head, loose = tuple(loose), []
            entries[name] = Entry(name, _strip(options), "-R" in options, tuple(loose), comment)
            loose = []
        if not entries:
            head, loose = tuple(loose), []
        return cls(tuple(entries.values()), head, tuple(loose), tuple(problems))

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def with_disabled(self, files: Collection[str]) -> list[Entry]:
        """The entries, and among them a disabled one for each comment that starts with another of *files*."""
        lines: list[str | Entry] = [*self.head]
        for entry in self.entries:
            lines += [*entry.above, entry]
        lines += self.tail
        unlisted = set(files) - set(self.names)
        entries: dict[str, Entry] = {}
        for line in lines:
            if isinstance(line, Entry):
                entries[line.name] = line
            elif words := _words(line.lstrip("# \t").partition("#")[0]):
                name, options = words[0].removeprefix("./").rstrip(":,;"), list(takewhile(_OPTION.fullmatch, words[1:]))
                # A line with nothing but the patch says where it belongs, rather than a sentence about it.
                if name in unlisted and (name not in entries or len(words) == len(options) + 1):
                    entries.pop(name, None)
                    entries[name] = Entry(name, _strip(options), "-R" in options, disabled=True)
        return list(entries.values())

    def rewritten(self, names: Sequence[str], bare: Collection[str]) -> str:
        """The text with *names* as its patches and every comment kept. Those in *bare* lose their options."""
        wanted = set(names)
        kept: dict[str, Entry] = {}
        orphans: list[str] = []
        for entry in self.entries:
            if entry.name in wanted:
                strip, reverse = (1, False) if entry.name in bare else (entry.strip, entry.reverse)
                kept[entry.name] = Entry(entry.name, strip, reverse, (*orphans, *entry.above), entry.comment)
                orphans = []
            else:
                orphans += [*entry.above, *([entry.comment.strip()] if entry.comment else [])]
        body = "".join(str(kept.get(name) or Entry(name)) for name in names)
        return "".join(f"{line}\n" for line in self.head) + body + "".join(f"{s}\n" for s in (*orphans, *self.tail))


def _words(line: str) -> list[str]:
    return re.sub(r"(?<=\s)-p\s+(?=\d)", "-p", line).split()


def _strip(options: Sequence[str]) -> int:
    return next((int(option[2:]) for option in options if option != "-R"), 1)


def _fault(name: str, options: list[str], seen: Collection[str]) -> tuple[str, str] | None:
    if len(seen) >= limits.PATCHES:
        return f"more than the limit of {limits.PATCHES} patches", "Check that it is the right file."
    if name.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "a merge conflict marker", "Finish the merge of this file."
    if not is_inside(name) or len(name) > 200:
        return f"{name[:200]!r} lies outside the series' folder in diffs/", "Write the bare name of a patch."
    if name in seen:
        return f"{name} is listed twice", "Remove one of the lines."
    if unknown := [option for option in options if not _OPTION.fullmatch(option)]:
        return f"unknown option {unknown[0][:80]!r} after {name}", "Write one patch a line, with -pN and -R at most."
    return None
