"""``series/<upstream>/profiles.toml``: named selections of patches, for every release of an upstream."""

import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem, count
from forkq.base.text import decode_saved
from forkq.queue import Series

_KEYS = ("description", "patches", "optional")
_EXAMPLE = 'A profile is a table: [NAME], and below it patches = ["first", "second"].'


@dataclass(frozen=True)
class Profile:
    """A series must have all of *patches* to offer the profile. The *optional* ones are taken where it has them."""

    name: str
    description: str
    patches: list[str]
    optional: list[str]

    def missing_from(self, series: Series) -> list[str]:
        return [text for text in self.patches if not find_patch(text, series.listing.names)]

    def names_in(self, series: Series) -> set[str]:
        found = (find_patch(text, series.listing.names) for text in (*self.patches, *self.optional))
        return set(filter(None, found))


def find_patch(text: str, names: Collection[str]) -> str | None:
    """The one of *names* that *text* means: with or without its suffix or its folder."""
    return next((n for n in (text, f"{text}.patch", f"{text}.diff", PurePath(text).name) if n in names), None)


def nearest(text: str, names: Iterable[str]) -> str:
    """A sentence that offers the most similar of *names*, or nothing if there are none."""
    stems = {re.sub(r"\.(patch|diff)$", "", name).lower(): name for name in names}
    close = get_close_matches(text.lower().removesuffix(".patch"), stems, 1, cutoff=0)
    return f"The nearest name is {stems[close[0]]}. " if close else ""


def label_of(profile: str) -> str:
    """A profile's name as a version's local label spells it."""
    return ".".join(str(int(part)) if part.isdigit() else part for part in re.split(r"[-_.]", profile.lower()))


def profiles_path(series: Series) -> str:
    return f"series/{series.folder.parent.name}/profiles.toml"


def read_profiles(series: Series) -> dict[str, Profile]:
    """The profiles of the upstream of *series*. Raises with every fault of the file."""
    where = profiles_path(series)
    if not (series.queue.root / where).exists():
        return {}
    text = decode_saved(limits.read(series.queue.root / where, limits.SETTINGS_BYTES), where)
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ForkqError(f"{where} is not valid TOML: {error}", _EXAMPLE) from None
    known = {entry.name for other in series.queue.series_of(series.name.upstream) for entry in other.entries}
    problems, labels = list[Problem](), dict[str, str]()
    for name, table in tables.items():
        faults = list(_faults(name, table, known))
        if not faults and (twin := labels.setdefault(label_of(name), name)) != name:
            faults.append((name, f"its wheels would get the same label as those of [{twin}]", "Rename one of them."))
        problems += (
            Problem(f"[{name}]: {message}", path=where, line=_line_of(text, name, word), hint=hint)
            for word, message, hint in faults
        )
    if problems:
        raise ForkqError(f"{where}: {count(len(problems), 'problem')}", problems=problems)
    return {
        name: Profile(name, table.get("description", ""), table["patches"], table.get("optional", []))
        for name, table in tables.items()
    }


def _faults(name: str, table: Any, known: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """For each fault: the word at which it is, the message, and the hint."""
    if not isinstance(table, dict):
        yield name, "this is a value or an array, not a profile", _EXAMPLE
        return
    if not re.fullmatch(r"[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*", name) or len(name) > 60:
        yield name, "the name cannot be part of a version", "Use at most 60 letters, digits and single dashes."
    for key, value in table.items():
        if isinstance(value, dict):
            yield (
                key,
                f"{key} is a table inside a profile",
                f'Write [{key}], or ["{name}.{key}"] for a name with a dot.',
            )
        elif key not in _KEYS:
            yield key, f"unknown key {key}", f"{nearest(key, _KEYS)}The keys are {', '.join(_KEYS)}."
        elif key == "description":
            if not isinstance(value, str):
                yield key, "description must be a string", "Put it in quotes."
        elif not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            yield key, f"{key} must be a list of names", f'Write {key} = ["first", "second"].'
        else:
            for item in (item for item in value if not find_patch(item, known)):
                yield item, f"{key}: no series has a patch {item!r}", f"{nearest(item, known)}`forkq list` shows them."
    if "patches" not in table and table.keys() <= set(_KEYS):
        yield name, "the key patches is missing", _EXAMPLE


def _line_of(text: str, profile: str, word: str) -> int:
    """The line of *word* in the table of *profile*. tomllib keeps no positions."""
    table = re.search(rf"(?m)^[ \t]*\[*[ \t]*[\"']?{re.escape(profile)}[\"']?[ \t]*[].=]", text)
    start = table.start() if table else 0
    found = re.compile(rf"(?m)^[^#\n]*?(?<![\w-]){re.escape(word)}[\"']|^[ \t]*{re.escape(word)}[ \t]*=").search(
        text, start
    )
    return text.count("\n", 0, found.start() if found and word != profile else start) + 1
