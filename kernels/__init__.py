"""Triton kernels and checkpoint formats. Wheels carry this package as ``<package>.forkq_kernels``."""
