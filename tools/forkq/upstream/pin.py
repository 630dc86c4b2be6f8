"""``pin.toml``: exactly which upstream bytes a series applies to."""

import re
import tomllib
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from forkq.base import limits
from forkq.base.errors import ForkqError, Problem, redact
from forkq.base.text import decode_saved
from forkq.base.tree import is_inside
from forkq.upstream.metadata import Overrides, override_requirement

FORMAT = 1
SOURCES = ("wheel", "sdist", "git")
PACKED = "0site"  # the build tag of a wheel that was packed from an installation
DISTRIBUTION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_KEYS: dict[str, type] = {
    "format": int,
    "upstream": str,
    "version": str,
    "source": str,
    "package": str,
    "source_prefix": str,
    "revision": int,
    "overrides": dict,
    "artifacts": list,
}
_ARTIFACT_KEYS: dict[str, type] = dict.fromkeys(("filename", "sha256", "path", "url", "commit"), str)


class SeriesName(NamedTuple):
    upstream: str
    version: Version

    @classmethod
    def parse(cls, text: str) -> "SeriesName":
        """Read ``vllm/0.35.0`` as people type it: ``vLLM/v0.35.0``, ``vllm==0.35.0``, ``series/vllm/0.35.0/``."""
        parts = [part.strip() for part in re.split(r"/|==|@", text.strip().strip("/"))]
        if len(parts) > 2 and parts[-3] in ("series", "diffs"):
            parts = parts[-2:]
        if len(parts) != 2 or not DISTRIBUTION.fullmatch(parts[0]):
            raise ForkqError(f"{text!r} is not a series name", "Write <upstream>/<version>, as in vllm/0.35.0.")
        return cls(canonicalize_name(parts[0]), parse_version(parts[1]))

    def __str__(self) -> str:
        return f"{self.upstream}/{self.version}"


def parse_version(text: str) -> Version:
    if len(text) > 128:
        raise ForkqError(f"the version {text[:40]}… is too long for a wheel's file name", "Use at most 128 characters.")
    try:
        return Version(text)
    except InvalidVersion:
        raise ForkqError(f"{text!r} is not a version", "Write one such as 0.35.0 or 0.23.0+vendor.") from None


@dataclass(frozen=True)
class Artifact:
    """One upstream file. Without *path* (relative to the queue) or *url*, it comes from the user's index."""

    filename: str
    sha256: str
    path: str | None = None
    url: str | None = None
    commit: str | None = None

    @property
    def packed(self) -> bool:
        return f"-{PACKED}-" in self.filename


@dataclass(frozen=True)
class Pin:
    name: SeriesName
    source: str
    package: str
    source_prefix: str
    artifacts: tuple[Artifact, ...]
    revision: int = 1
    overrides: Overrides = field(default_factory=dict)

    @property
    def package_path(self) -> str:
        """The import package's folder in upstream's repository."""
        return self.source_prefix + self.package.replace(".", "/")

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "upstream": self.name.upstream,
            "version": str(self.name.version),
            "source": self.source,
            "package": self.package,
            "source_prefix": self.source_prefix,
            "revision": self.revision,
            **({"overrides": dict(self.overrides)} if self.overrides else {}),
            "artifacts": [{key: value for key, value in vars(a).items() if value} for a in self.artifacts],
        }

    def __str__(self) -> str:
        from tomli_w import dumps

        table = self.as_dict()
        artifacts = table.pop("artifacts")
        return dumps(table) + "".join(f"\n[[artifacts]]\n{dumps(artifact)}" for artifact in artifacts)


def read_pin(path: Path, name: SeriesName) -> Pin:
    """Read the pin of series *name*. Raises with every problem that it has."""
    if not path.is_file():
        raise ForkqError(f"{name} has no pin.toml", f"Run `forkq pin {name}`.")
    try:
        table = tomllib.loads(decode_saved(limits.read(path, limits.SETTINGS_BYTES), str(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ForkqError(f"{path} is not valid TOML: {error}", "Correct that line; text needs quotes.") from None
    return pin_from(table, name, str(path))


def pin_from(table: dict[str, Any], name: SeriesName, where: str) -> Pin:
    if isinstance(table.get("format"), int) and table["format"] > FORMAT:
        raise ForkqError(f"{where} has format {table['format']}, and this forkq reads {FORMAT}", "Upgrade forkq.")
    faults = _type_faults(table, _KEYS, ("format", "version", "package", "artifacts"))
    entries = table.get("artifacts")
    for entry in entries if isinstance(entries, list) else ():
        faults += _type_faults(entry if isinstance(entry, dict) else {}, _ARTIFACT_KEYS, ("filename", "sha256"))
    if not faults:
        table = _trimmed(table)
        prefix = table.get("source_prefix", "").rstrip("/")
        pin = Pin(
            name,
            table.get("source", "wheel").lower(),
            table["package"],
            prefix and f"{prefix}/",
            tuple(
                Artifact(**_trimmed(entry) | {"sha256": entry["sha256"].strip().lower()})
                for entry in table["artifacts"]
            ),
            table.get("revision", 1),
            {canonicalize_name(key): value for key, value in table.get("overrides", {}).items()},
        )
        if not (faults := _value_faults(pin, table)):
            return pin
    problems = [Problem(fault, path=where) for fault in faults]
    raise ForkqError(f"the pin of {name} is not valid", f"Correct it, or run `forkq pin {name} --replace`.", problems)


def _trimmed(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value.strip() if isinstance(value, str) else value for key, value in table.items()}


def _type_faults(table: dict[str, Any], types: dict[str, type], required: tuple[str, ...]) -> list[str]:
    kinds = {int: "a whole number", str: "text in quotes", dict: "a table", list: "a list of tables"}
    faults = [f"`{key}` is missing" for key in required if key not in table]
    for key, value in table.items():
        if key not in types:
            near = get_close_matches(key.lower(), types, 1)
            faults.append(f"unknown key `{key}`" + (f": did you mean `{near[0]}`?" if near else ""))
        elif type(value) is not types[key]:
            faults.append(f"`{key}` must be {kinds[types[key]]}")
    return faults


def _value_faults(pin: Pin, table: dict[str, Any]) -> list[str]:
    stated = f"{table.get('upstream', pin.name.upstream)}/{table['version']}"
    try:
        same_series = SeriesName.parse(stated) == pin.name
    except ForkqError:
        same_series = False
    rules = [
        (table["format"] == FORMAT, f"`format` must be {FORMAT}"),
        (same_series, f"it pins {stated}, but lies in the folder of {pin.name}"),
        (pin.source in SOURCES, f"`source` must be one of {', '.join(SOURCES)}"),
        (all(part.isidentifier() for part in pin.package.split(".")), "`package` must be an import name"),
        (not pin.source_prefix or is_inside(pin.source_prefix[:-1]), "`source_prefix` must be a folder in the tree"),
        (pin.revision >= 0, "`revision` must not be negative"),
        (bool(pin.artifacts), "it lists no artifact"),
    ]
    for artifact in pin.artifacts:
        file, url = artifact.filename, artifact.url
        rules += [
            (is_inside(file) and "/" not in file, f"{file!r} is not a plain file name"),
            (pin.source != "wheel" or is_wheel_of(file, pin.name), f"{file} is not a wheel of {pin.name}"),
            (bool(re.fullmatch("[0-9a-f]{64}", artifact.sha256)), f"the sha256 of {file} must be 64 hex digits"),
            (url is None or is_url(url), f"the url of {file} is not a URL"),
            (url is None or without_credentials(url) == url, f"the url of {file} holds credentials: use ~/.netrc"),
            (pin.source != "git" or bool(url or artifact.path), "a git pin needs a url or a path"),
            (
                pin.source != "git" or bool(re.fullmatch("[0-9a-f]{40}([0-9a-f]{24})?", artifact.commit or "")),
                "`commit` must be a full commit hash",
            ),
        ]
    faults = [fault for holds, fault in rules if not holds]
    for dependency, value in pin.overrides.items():
        try:
            override_requirement(dependency, value)
        except ForkqError as error:
            faults.append(f"{error.message}. {error.hint}")
    return faults


def wheel_series(filename: str) -> SeriesName | None:
    try:
        upstream, version, _, _ = parse_wheel_filename(filename)
    except (InvalidWheelFilename, InvalidVersion):
        return None
    return SeriesName(upstream, version)


def is_wheel_of(filename: str, name: SeriesName) -> bool:
    """A vendor's wheel that keeps upstream's version may be pinned under a local label, such as ``1.0+vendor``."""
    return wheel_series(filename) in (name, name._replace(version=Version(name.version.public)))


def is_url(text: str) -> bool:
    """A URL that git or an HTTP client reads as a place, never as an option or a command."""
    return re.fullmatch(r"((https?|ssh|git)://\w|file://|\w[\w.-]*@\w[\w.-]*:)[^\s]*", text) is not None


def without_credentials(url: str) -> str:
    """*url* as it may be recorded. The user name of an ssh URL, mostly ``git``, is no secret."""
    if url.startswith("ssh://"):
        return re.sub(r"^(ssh://[^/:@]*):[^/]*@", r"\1@", url)
    return redact(url).partition("#")[0]
