"""Choosing one of a release's wheels as pip would."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from packaging import tags
from packaging.utils import parse_wheel_filename

from forkq.base.errors import ForkqError
from forkq.upstream.pin import Artifact

_LEGACY = {"manylinux2014": 17, "manylinux2010": 12, "manylinux1": 5}
_MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}
_NEWEST_GLIBC = 99


@dataclass(frozen=True)
class Target:
    """The machine that a wheel is for. A field that is None has this machine's value."""

    platform: str | None = None
    python: str | None = None

    def ranked(self, wheels: Sequence[Artifact]) -> list[Artifact]:
        """The *wheels* that install there, best first."""
        order = {tag: rank for rank, tag in reversed(list(enumerate(self._tags())))}
        fitting = []
        for wheel in wheels:
            _, _, build, offered = parse_wheel_filename(wheel.filename)
            if ranks := [order[tag] for tag in offered if tag in order]:
                fitting.append(((-min(ranks), build), wheel))
        return [wheel for _, wheel in sorted(fitting, key=lambda pair: pair[0], reverse=True)]

    def choose(self, wheels: Sequence[Artifact]) -> Artifact:
        if ranked := self.ranked(wheels):
            return ranked[0]
        python = ".".join(map(str, self._python()))
        raise ForkqError(
            f"no pinned wheel fits {self.platform or 'this machine'} with Python {python}; "
            f"the pin has {', '.join(wheel.filename for wheel in wheels)}",
            "Choose one with --platform and --python-version.",
        )

    def _python(self) -> tuple[int, int]:
        if self.python is None:
            return sys.version_info[:2]
        if not (match := re.fullmatch(r"(?:cp|py)?(3)\.?(\d{1,2})(\.\d+)?", self.python.strip())):
            raise ForkqError(f"{self.python!r} is not a Python version", "Write one such as 3.12.")
        return int(match[1]), int(match[2])

    def _tags(self) -> list[tags.Tag]:
        if self.platform is None and self.python is None:
            return list(tags.sys_tags())
        python = self._python()
        interpreter = f"cp{python[0]}{python[1]}"
        platforms = _platforms(self.platform) if self.platform else list(tags.platform_tags())
        return [
            *tags.cpython_tags(python, [interpreter], platforms),
            *tags.compatible_tags(python, interpreter, platforms),
        ]


def _platforms(text: str) -> list[str]:
    """The platform tags that a machine accepts. ``aarch64`` and Docker's ``linux/arm64`` mean any Linux on it."""
    text = re.sub(r"[-/]", "_", text.strip().lower())
    match = re.fullmatch(
        r"(?:linux_|(manylinux\d+)_|manylinux_2_(\d\d?)_)?(x86_64|aarch64|arm64|amd64|ppc64le|s390x)", text
    )
    if not match:
        return text.split(".")
    machine = _MACHINES.get(match[3], match[3])
    platforms = []
    for glibc in range(_LEGACY.get(match[1]) or int(match[2] or _NEWEST_GLIBC), 4, -1):
        platforms.append(f"manylinux_2_{glibc}_{machine}")
        platforms += (f"{name}_{machine}" for name, version in _LEGACY.items() if version == glibc)
    return [*platforms, f"linux_{machine}"]
