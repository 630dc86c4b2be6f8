"""Carried into each wheel as <package>.forkq_kernels."""
