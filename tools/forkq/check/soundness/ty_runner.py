"""Running the type checker ty on a patched release, apart from the user's environment and settings."""

import hashlib
import os
import re
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import tomli_w
from ty import find_ty_bin

from forkq.base.errors import ForkqError
from forkq.base.text import decode, encode
from forkq.base.transaction import locked
from forkq.base.tree import File, Tree, parents, write_file
from forkq.upstream import Upstream, cache
from forkq.upstream.archive import ZipTree

_PYTHON = "3.13"
# A class with an unknown base may have any attribute, and most of an engine's classes derive from torch.nn.Module.
# These stubs make that one base known.
_MODULE_MEMBERS = """
    __init__ __call__ _apply _buffers _modules _parameters add_module apply bfloat16 buffers children compile cpu cuda
    eval float forward get_buffer get_parameter get_submodule half load_state_dict modules named_buffers named_children
    named_modules named_parameters parameters register_buffer register_forward_hook register_forward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_submodule state_dict to to_empty
    train training
"""
_ANYTHING = "from typing import Any\ndef __getattr__(name: str) -> Any: ...\n"
_STUBS = {
    "torch/__init__.pyi": f"{_ANYTHING}from . import nn as nn\n",
    "torch/nn/__init__.pyi": f"{_ANYTHING}class Module:\n"
    + "".join(f"    {n}: Any\n" for n in _MODULE_MEMBERS.split()),
}
_HEADING = re.compile(r"^(?:error|warning)\[([\w-]+)\]: (.*)\n *--> (.+):(\d+):(\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class Diagnostic:
    """*notes* are the lines that ty prints after ``info:``."""

    rule: str
    message: str
    path: str
    line: int
    column: int
    notes: tuple[str, ...]


def run_ty(
    upstream: Upstream, changes: Mapping[str, File | None], paths: Sequence[str], rules: Iterable[str]
) -> list[Diagnostic]:
    """What *rules* find in the files *paths* of *upstream* with *changes* on top.

    The checker sees no installed package, so whatever comes from one has an unknown type.
    """
    if not paths:
        return []
    settings = {
        "environment": {
            "python": "../environment",
            "python-version": _PYTHON,
            "python-platform": "linux",
            "root": [f"./{upstream.pin.source_prefix}"],
        },
        "analysis": {"respect-type-ignore-comments": False},
        "rules": {"all": "ignore"} | dict.fromkeys(rules, "error"),
    }
    with tempfile.TemporaryDirectory(prefix="forkq-") as folder:
        scratch = Path(folder).resolve()
        for path, stub in _STUBS.items():
            write_file(scratch / f"environment/lib/python{_PYTHON}/site-packages" / path, File(encode(stub)))
        (scratch / "ty.toml").write_text(tomli_w.dumps(settings))
        stock = _cached_copy(upstream) or _unpack(upstream.tree, _listing(upstream), scratch / "upstream")
        _lay_over(stock, changes, scratch / "tree")
        options = ["--config-file=../ty.toml", "--output-format=full", "--color=never", "--exit-zero"]
        command = [find_ty_bin(), "check", *options, "--", *paths]
        result = subprocess.run(command, cwd=scratch / "tree", capture_output=True, env={})
    if result.returncode:
        cause = decode(result.stderr or result.stdout).strip()[-500:]
        raise ForkqError(f"the type checker ty failed: {cause}", "Reinstall forkq, or try another version of ty.")
    found = []
    for report in re.split(r"^(?=error\[|warning\[)", decode(result.stdout), flags=re.MULTILINE):
        if heading := _HEADING.match(report):
            notes = tuple(re.findall(r"^info: (.*)", report, re.MULTILINE))
            found.append(Diagnostic(heading[1], heading[2], heading[3], int(heading[4]), int(heading[5]), notes))
    return found


@lru_cache(maxsize=2)
def _cached_copy(upstream: Upstream) -> Path | None:
    """A folder of the cache with upstream's Python files; None where the cache is read-only."""
    listing = _listing(upstream)
    folder = cache.root() / "unpacked" / hashlib.sha256(ascii(listing).encode()).hexdigest()
    writable = os.access(next(parent for parent in (folder, *folder.parents) if parent.exists()), os.W_OK)
    return _unpack(upstream.tree, listing, folder) if writable else None


def _listing(upstream: Upstream) -> list[tuple[str, int, int]]:
    """Path, size and checksum of each Python file."""
    tree = upstream.tree
    paths = sorted(path for path in tree if path.endswith(".py") and path.startswith(upstream.pin.source_prefix))
    if isinstance(tree, ZipTree):
        return [(path, tree.paths[path].file_size, tree.paths[path].CRC) for path in paths]
    return [(path, len(data := tree[path].data), zlib.crc32(data)) for path in paths]


def _unpack(tree: Tree, listing: Iterable[tuple[str, int, int]], folder: Path) -> Path:
    """Write the files that *folder* lacks or has cut short, which completes the work of a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        for path, size, _ in listing:
            copy = folder / path
            if not copy.exists() or copy.stat().st_size != size:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(tree[path].data)
    return folder


def _lay_over(stock: Path, changes: Mapping[str, File | None], target: Path) -> None:
    """Make *target* from the changed Python files, and links to all that is unchanged in *stock*."""
    changed = {path: file for path, file in changes.items() if path.endswith(".py")}
    folders = {""} | {parent for path in changed for parent in parents(path)}
    for folder in sorted(folders):
        (target / folder).mkdir()
        for entry in (stock / folder).iterdir() if (stock / folder).is_dir() else ():
            path = entry.relative_to(stock).as_posix()
            if path not in folders and path not in changed:
                (target / path).symlink_to(entry)
    for path, file in changed.items():
        if file:
            (target / path).write_bytes(file.data)
