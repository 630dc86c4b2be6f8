"""Benchmarks. Run one with ``python -P -m bench.<name>``, with ``tools`` on the path."""
