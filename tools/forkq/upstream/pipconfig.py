"""The user's pip settings, read as pip reads them, also where pip is not installed; and uv's index variables."""

import configparser
import os
import re
import sys
from pathlib import Path
from urllib.parse import quote

from forkq.base.errors import ForkqError

_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}


def read_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    for path in _files():
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # their messages quote the line, which may hold a password
            raise ForkqError(f"pip's settings in {path} cannot be read", "`pip config debug` shows why.") from None
    sections = [section for section in ("global", "install", "download") if parser.has_section(section)]
    items = [item for section in sections for item in parser.items(section)]
    items += _uv_settings()
    items += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_")]
    named = ((key.lower().replace("_", "-").removeprefix("--"), value.strip()) for key, value in items)
    return {_ALIASES.get(key, key): value for key, value in named if value}


def _uv_settings() -> list[tuple[str, str]]:
    """uv's index variables, under the names of pip's settings. pip's own variables win over them."""

    def words(*names: str) -> list[str]:
        return [word for name in names for word in os.environ.get(name, "").split()]

    def urls(*names: str) -> list[str]:
        return [_with_uv_credentials(word) for word in words(*names)]

    settings = {
        "index-url": urls("UV_DEFAULT_INDEX", "UV_INDEX_URL")[:1],
        "extra-index-url": urls("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        "find-links": [place for word in words("UV_FIND_LINKS") for place in word.split(",")],
        "trusted-host": [word.rpartition("://")[2] for word in words("UV_INSECURE_HOST")],
    }
    return [(key, " ".join(values)) for key, values in settings.items()]


def _with_uv_credentials(index: str) -> str:
    """The URL of *index*. One that is written ``NAME=URL`` may have its credentials in variables."""
    if not (match := re.fullmatch(r"([\w.-]+)=(\w+://)(.*)", index)):
        return index
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", match[1]).upper()
    user, password = (quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return f"{match[2]}{user}:{password}@{match[3]}" if user or password else match[2] + match[3]


def _files() -> list[Path]:
    """From the weakest to the strongest."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    home = Path("~").expanduser()
    files = [Path(folder, "pip/pip.conf") for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files += [Path("/etc/pip.conf"), Path("/Library/Application Support/pip/pip.conf")]
    if not (chosen and Path(chosen).exists()):
        files += [home / ".pip/pip.conf", Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf")]
        files.append(home / "Library/Application Support/pip/pip.conf")
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(chosen)] if chosen else [])]
