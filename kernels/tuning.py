"""Tuning tables: the launch configurations that ``tune`` found fastest on one GPU, under one release of Triton.

An entry belongs to one layer and one size class, and ``tune`` has checked its results there. So nothing is carried over
to other shapes, and a table that was edited, or made for other kernels, is ignored.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton

from .launch_config import LaunchConfig, Plan

KERNELS = Path(__file__).parent
SHIPPED = KERNELS / "tuned"
FOLDERS = {"exl3": "exl3", "experts": "exl3", "fp8": "block_fp8", "head": "int8_head"}  # by a layer name's first word
COMMAND = f"python -m {__package__}"
DAMAGE = ValueError, TypeError, KeyError, AttributeError, RecursionError  # what reading a damaged table raises

Entries = dict[tuple[str, int], Plan]  # by layer name and size class

logger = logging.getLogger(__name__)


def size_class(rows: int) -> int:
    """The next power of two."""
    return 1 << (rows - 1).bit_length()


class Table:
    """Never changes, and hashes by identity, so that choices can be cached for each table."""

    def __init__(self, entries: Mapping[tuple[str, int], Plan] | None = None) -> None:
        self.entries: Mapping[tuple[str, int], Plan] = dict(entries or {})

    def find(self, layer: str, rows: int) -> Plan | None:
        return self.entries.get((layer, size_class(rows)))


def cache_folder() -> Path:
    if root := os.environ.get("FORKQ_CACHE"):
        return Path(os.path.expanduser(root), "tuned")  # noqa: PTH111 (Path's raises for a user without a home)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "forkq", "tuned")  # noqa: PTH111


def file_name(gpu: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")
    return f"{slug}.triton-{'.'.join(triton.__version__.split('.')[:2])}.json"


def load(gpu: str) -> Table:
    """The shipped table for the GPU of this name, under the user's own."""
    name, entries = file_name(gpu), Entries()
    for folder in (SHIPPED, cache_folder()):
        try:
            tables = sorted(path for path in folder.iterdir() if path.suffix == ".json")
        except FileNotFoundError:
            continue
        except OSError as error:
            _ignore(folder, f"it cannot be read ({error.strerror})")
            continue
        if folder / name in tables:
            entries |= read(folder / name, gpu)
            continue
        for path in tables:
            written = _written_name(path)
            if written == name:
                logger.warning("Ignoring the tuning table %s: it was renamed. Name it %s again.", path, name)
            elif written.partition(".")[0] == name.partition(".")[0] and folder != SHIPPED:  # a user cannot mend those
                _ignore(path, f"it is for another release of Triton than {triton.__version__}")
    return Table(entries)


def read(path: Path, gpu: str) -> Entries:
    """The usable entries of a table. It warns about the rest."""
    try:
        content = json.loads(path.read_bytes())
        if content.pop("checksum") != _checksum(content):
            raise ValueError("its checksum is wrong")
        if (content["gpu"], content["file"]) != (gpu, file_name(gpu)):
            raise ValueError(f"it was written as {content['file']}")
        # A queue that took single patches with `forkq add` lacks the other families.
        present = [folder for folder in content["kernels"] if (KERNELS / folder).is_dir()]
        outdated = sorted(folder for folder in present if content["kernels"][folder] != _digest(folder))
        entries = {
            (layer, int(rows)): tuple(LaunchConfig(**config) for config in plan)
            for layer, plans in content["layers"].items()
            if _folder(layer) not in outdated
            for rows, plan in plans.items()
        }
    except OSError as error:
        _ignore(path, f"it cannot be read ({error.strerror})")
    except DAMAGE as error:
        _ignore(path, f"it is damaged ({error if isinstance(error, ValueError) else 'it lacks the form of a table'})")
    else:
        if outdated:
            _ignore(path, "these kernels have changed since it was tuned", f"the {' and '.join(outdated)} entries of")
        return entries
    return {}


def write(path: Path, gpu: str, entries: Entries) -> None:
    """Replace the file in one step, since an engine may be starting."""
    layers: dict[str, dict[str, Any]] = {}
    for (layer, rows), plan in sorted(entries.items()):
        layers.setdefault(layer, {})[str(rows)] = [config.settings() for config in plan]
    kernels = {folder: _digest(folder) for folder in sorted(set(map(_folder, layers)))}
    content = {"gpu": gpu, "file": file_name(gpu), "kernels": kernels, "layers": layers}
    text = json.dumps(content | {"checksum": _checksum(content)}, indent=1)
    text = re.sub(r"\[[^\]]*\]", lambda plan: json.dumps(json.loads(plan[0])), text)  # a line for each entry
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text + "\n")
    partial.replace(path)


def _written_name(path: Path) -> str:
    try:
        return str(json.loads(path.read_bytes())["file"])
    except (OSError, *DAMAGE):
        return path.name


def _ignore(path: Path, reason: str, what: str = "the tuning table") -> None:
    logger.warning("Ignoring %s %s: %s. Run `%s tune`, or delete the file.", what, path, reason, COMMAND)


def _folder(layer: str) -> str:
    return FOLDERS[layer.partition(":")[0]]


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _digest(folder: str) -> str:
    """Of the source that gives a configuration its meaning. Loaders and references are not part of that."""
    paths = [
        KERNELS / "launch_config.py",
        KERNELS / "device.py",
        KERNELS / "hopper.py",
        *sorted((KERNELS / folder).glob("*.py")),
    ]
    sources = (path.read_text(encoding="utf-8") for path in paths)
    return _checksum([source for source in sources if ".jit" in source or "LaunchConfig" in source])
