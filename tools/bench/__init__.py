"""Benchmarks. Run one with ``python -m bench.<name>``, with ``tools`` on the path."""
