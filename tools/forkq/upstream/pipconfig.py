"""The user's pip settings, read as pip reads them, also where pip is not installed."""

import configparser
import os
import sys
from pathlib import Path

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
    items += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_")]
    named = ((key.lower().replace("_", "-").removeprefix("--"), value.strip()) for key, value in items)
    return {_ALIASES.get(key, key): value for key, value in named if value}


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
