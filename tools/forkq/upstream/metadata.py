"""The files of a dist-info folder that forkq rewrites: METADATA and RECORD."""

import base64
import csv
import hashlib
import io
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from forkq.base.errors import ForkqError, redact
from forkq.base.text import decode, encode

Overrides = Mapping[str, str | bool]  # a specifier, `@ URL` or whole requirement; False drops the dependency


class Row(NamedTuple):
    """One line of RECORD."""

    path: str
    hash: str = ""
    size: str = ""

    @classmethod
    def of(cls, path: str, data: bytes) -> "Row":
        return cls(path, record_hash(data), str(len(data)))


def record_hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def read_record(data: bytes) -> dict[str, Row]:
    try:
        return {row[0]: Row(*row[:3]) for row in csv.reader(io.StringIO(decode(data), newline="")) if row}
    except csv.Error as error:
        raise ForkqError(f"RECORD cannot be read: {error}", "Get the distribution again.") from None


def write_record(rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return encode(text.getvalue())


def stated_version(metadata: bytes) -> Version | None:
    """The version in a METADATA or PKG-INFO file, if it has a valid one."""
    match = re.search(r"^Version: *(\S+)", decode(metadata), re.MULTILINE)
    try:
        return Version(match[1] if match else "")
    except InvalidVersion:
        return None


def override_requirement(name: str, value: object) -> Requirement | None:
    """What the override of dependency *name* asks for; None to drop it."""
    if value is False:
        return None
    hint = f'Write {name} = "==1.2.3", or {name} = false to drop it.'
    if not isinstance(value, str) or re.search(r"[\r\n]", value):
        raise ForkqError(f"the override of {name} must be one line of text, or false", hint)
    if redact(value) != value:
        raise ForkqError(f"the override of {name} holds credentials", "Keep them in ~/.netrc.")
    text = value.strip().removeprefix("*")
    if re.match(r"v?\d+(\.\d|$)", text):
        text = f"=={text}"
    try:
        requirement = Requirement(text if re.match(r"\w", text) else f"{name} {text}")
    except InvalidRequirement:
        raise ForkqError(f"the override of {name}, {value!r}, is not a requirement", hint) from None
    if canonicalize_name(requirement.name) != name and not (requirement.specifier or requirement.url):
        raise ForkqError(f"the override of {name}, {value!r}, names no version", hint)
    return requirement


def rewrite_metadata(data: bytes, overrides: Overrides, version: str | None = None) -> bytes:
    """METADATA with another version and dependencies. Every other byte stays."""
    text = decode(data)
    newline = "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"
    head, separator, body = text.partition(newline * 2)
    lines = []
    unseen = dict(overrides)
    for line in re.split(rf"{newline}(?![ \t])", head.removesuffix(newline)):
        key, _, value = line.partition(":")
        name = canonicalize_name(re.split(r"[^\w.-]", value.strip())[0])
        if key.lower() == "version" and version:
            line = f"Version: {version}"
        elif key.lower() == "requires-dist" and name in overrides:
            unseen.pop(name, None)
            if not (wanted := override_requirement(name, overrides[name])):
                continue
            stock = Requirement(" ".join(value.split()))
            if canonicalize_name(wanted.name) == name:
                wanted.extras = wanted.extras or stock.extras
            wanted.marker = wanted.marker or stock.marker
            line = f"Requires-Dist: {wanted}"
        lines.append(line)
    added = (override_requirement(name, value) for name, value in unseen.items())
    lines += (f"Requires-Dist: {requirement}" for requirement in added if requirement)
    return encode(newline.join(lines) + (separator or newline) + body)


def parse_overrides(requirements: Iterable[str]) -> Overrides:
    """Requirements such as ``torch==2.13.0`` as a pin's overrides."""
    overrides = {}
    for text in requirements:
        name, rest = re.split(r"(?<=[\w.-])(?![\w.-])|$", text.strip(), maxsplit=1)
        override_requirement(canonicalize_name(name), text)
        overrides[str(canonicalize_name(name))] = rest.strip()
    return overrides
