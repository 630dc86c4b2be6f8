"""Keep a fork of a Python distribution as a queue of reviewable patches."""

__version__ = "0.1.0"
