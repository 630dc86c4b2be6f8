"""Keep a fork of a Python distribution as a queue of reviewable patches. ``__all__`` is the public API."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from forkq.aliases import AliasImporter

if TYPE_CHECKING:
    from forkq.api import (
        ForkqError,
        Problem,
        Queue,
        RefreshResult,
        build_wheel,
        check_series,
        list_series,
        open_queue,
        refresh_series,
    )

__version__ = "0.2.0"
__all__ = [
    "ForkqError",
    "Problem",
    "Queue",
    "RefreshResult",
    "build_wheel",
    "check_series",
    "list_series",
    "open_queue",
    "refresh_series",
]

sys.meta_path.insert(0, AliasImporter())


def __getattr__(name: str) -> object:
    """Import the API when it is first used, so that ``forkq --help`` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'forkq' has no attribute {name!r}")
    return getattr(import_module("forkq.api"), name)
