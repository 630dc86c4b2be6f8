"""Triton kernels and checkpoint formats. Wheels carry this package as ``<package>.forkq_kernels``.

Every matrix product here is [M, K] activations times an [N, K] weight. ``rows`` always counts rows of the activations
(M), ``outputs`` is N and ``inputs`` is K. A row is a token, or in an MoE layer one pair of token and expert.
"""
