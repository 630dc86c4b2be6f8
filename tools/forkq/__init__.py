"""Keep a fork of a Python distribution as a queue of reviewable patches."""

import sys

from forkq.aliases import AliasImporter

__version__ = "0.1.0"

sys.meta_path.insert(0, AliasImporter())
