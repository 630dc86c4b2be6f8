"""Choosing patches from a series: by profile, ``--only``, ``--without`` and ``--until``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forkq.base.errors import ForkqError
from forkq.queue import Series
from forkq.queue.manifest import sha256
from forkq.queue.profiles import Profile, find_patch, label_of, nearest, profiles_path, read_profiles


class NotOffered(ForkqError):
    """A series lacks a profile or a patch, which another series may have."""


@dataclass(frozen=True)
class Selection:
    """*without* and *until* narrow what *profile* or *only* choose; with neither of those, the whole series."""

    profile: str | None = None
    only: Sequence[str] = ()
    without: Sequence[str] = ()
    until: str | None = None

    @classmethod
    def recorded(cls, record: dict[str, Any] | None) -> "Selection":
        return cls(record["profile"], record["only"], record["without"], record["until"]) if record else cls()

    def names_in(self, series: Series) -> list[str]:
        """The chosen patches, in the series' order."""
        names = series.listing.names
        chosen = {listed_name(series, text) for text in self.only} or set(names)
        if self.profile is not None:
            if self.only:
                raise ForkqError("a profile and --only exclude each other", "Narrow a profile with --without.")
            chosen = _profile(series, self.profile).names_in(series)
        everywhere = (
            {entry.name for other in series.queue.all_series() for entry in other.entries} if self.without else ()
        )
        for text in self.without:  # leaving out a patch that only other series have is no mistake
            if find_patch(text, names) or not find_patch(text, everywhere):
                chosen.discard(listed_name(series, text))
        if self.until is not None:
            names = names[: names.index(listed_name(series, self.until)) + 1]
        if self.only and chosen.isdisjoint(names):
            raise ForkqError(f"no patch of {series.name} is left by: {self}", "Leave --without or --until out.")
        return [name for name in names if name in chosen]

    def offered_by(self, choices: Sequence[Series]) -> list[Series]:
        """Those of *choices* that have the profile and the patches that it names. Raises if none has."""
        found, errors = [], []
        for series in choices:
            try:
                self.names_in(series)
                found.append(series)
            except NotOffered as error:
                errors.append(error)
        if errors and not found:
            problems = [problem for error in errors for problem in error.as_problems()]
            raise errors[0] if len(errors) == 1 else ForkqError(f"no series offers {self}", problems=problems)
        return found

    def record(self, series: Series) -> dict[str, Any] | None:
        """What a manifest says of it; None for the whole series. *label* ends the label of its wheels."""
        names = self.names_in(series)
        omitted = [name for name in series.listing.names if name not in names]
        if not omitted and self.profile is None:
            return None
        parts = [label_of(self.profile)] if self.profile else []
        if not self.profile or self.without or self.until:
            parts.append(f"subset{sha256(ascii(names).encode())[:6]}")
        chosen = {"profile": self.profile, "only": list(self.only), "without": list(self.without), "until": self.until}
        return chosen | {"omitted": omitted, "label": ".".join(parts)}

    def __str__(self) -> str:
        parts = {"profile": self.profile, "only": ", ".join(self.only), "without": ", ".join(self.without)}
        return "; ".join(f"{word} {value}" for word, value in (parts | {"until": self.until}).items() if value)


WHOLE = Selection()


def listed_name(series: Series, text: str) -> str:
    """The enabled patch of *series* that *text* names."""
    where = f"series/{series.name}/series"
    name = find_patch(text, [entry.name for entry in series.entries])
    if name is None:
        hint = f"{nearest(text, series.listing.names)}`forkq list {series.name}` shows what {where} lists."
        raise NotOffered(f"{series.name} has no patch {text}", hint)
    if name in series.disabled:
        raise ForkqError(f"{name} is disabled in {where}", "Uncomment its line.")
    return name


def _profile(series: Series, name: str) -> Profile:
    profiles, where = read_profiles(series), profiles_path(series)
    if name not in profiles:
        known = f"It has: {', '.join(profiles)}." if profiles else f'Write [{name}] there, and patches = ["…"].'
        raise NotOffered(f"{where} has no profile {name}", nearest(name, profiles) + known)
    if missing := profiles[name].missing_from(series):
        raise NotOffered(
            f"the profile {name} needs {', '.join(missing)}, which {series.name} lacks or disables",
            f"Bring it into the series. If this release does without it, list it under `optional` in {where}.",
        )
    return profiles[name]
