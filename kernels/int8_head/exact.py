"""Recomputes, from the unquantized weight, every logit that could be the largest.

After the int8 product, one kernel bounds each token's largest logit from below, one lists the rows whose upper bound
reaches that, and one gathers and multiplies those rows. The list's length stays on the device: all grids are fixed.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from . import tiles
from .product import follow, product
from .weights import Int8Head

# Logits for one program of the two scans. From 4096 to 16384 the time changes by 1%.
SCAN_ELEMENTS = 8192
SCAN_WARPS = 8
# With one, a long list of candidates takes 10% longer.
PROGRAMS_PER_MULTIPROCESSOR = 2


@triton.jit
def _interval(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    ROUNDING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The int8 logits, and how far the unquantized ones can be from them. ``row`` and ``token`` broadcast.

    With w = q + e and x = p + d, the difference is e·x + q·d, which is at most ‖e‖‖x‖ + ‖q‖‖d‖. Where that is zero,
    as outside the matrix, the logit is already right.
    """
    logit = tl.load(out + token * rows + row, mask=(row < rows) & (token < tokens), other=0.0).to(tl.float32)
    weight_error = tl.load(norms + row, mask=row < rows, other=0.0)
    weight_length = tl.load(norms + rows + row, mask=row < rows, other=0.0)
    x_length = tl.load(stats + 4 * token + 1, mask=token < tokens, other=0.0)
    x_error = tl.load(stats + 4 * token + 2, mask=token < tokens, other=0.0)
    error = weight_error * x_length + weight_length * x_error
    return logit, tl.where(error > 0, error + ROUNDING * tl.abs(logit), 0.0)


@triton.jit
def _is_candidate(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """Whether a logit may, once rounded, equal or pass the rounded largest one. Ties then break as without int8."""
    logit, error = _interval(out, norms, stats, row, token, rows, tokens, ROUNDING)
    best = tl.load(stats + 4 * token + 3, mask=token < tokens, other=0.0)
    # Engines pad batches with zeros, where all rows tie, but without error.
    return (error > 0) & ((logit + error).to(out.dtype.element_ty) >= best.to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["tokens"])
def _bound(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    vocabulary: tl.tensor,
    ROUNDING: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    logit, error = _interval(out, norms, stats, row, token[:, None], rows, tokens, ROUNDING)
    lower = tl.max(tl.where(row < vocabulary, logit - error, float("-inf")), 1)
    tl.atomic_max(stats + 4 * token + 3, lower, mask=token < tokens, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _select(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    ROUNDING: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.arange(0, TOKENS)[:, None]
    wanted = tl.max(_is_candidate(out, norms, stats, row[None, :], token, rows, tokens, ROUNDING).to(tl.int32), 0)
    found = tl.sum(wanted)
    if found > 0:
        start = tl.atomic_add(count, found, sem="relaxed")
        tl.store(chosen + start + tl.cumsum(wanted, 0) - 1, row, mask=wanted > 0)


@triton.jit(do_not_specialize=["tokens"])
def _recompute(
    out: tl.tensor,
    norms: tl.tensor,
    stats: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    HIDDEN: tl.constexpr,
    ROUNDING: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
    total = tl.load(count)
    token = tl.arange(0, TOKENS)[None, :]
    start = tl.program_id(0) * ROWS
    while start < total:
        slot = start + tl.arange(0, ROWS)
        row = tl.load(chosen + slot, mask=slot < total, other=rows)[:, None]
        logits = tl.zeros((ROWS, TOKENS), tl.float32)
        for first in range(0, HIDDEN, DEPTH):
            k = first + tl.arange(0, DEPTH)
            inside = (row < rows) & (k[None, :] < HIDDEN)
            left = tl.load(weight + row.to(tl.int64) * weight_stride + k[None, :], mask=inside, other=0.0)
            right = tl.load(x + token * x_stride + k[:, None], (token < tokens) & (k[:, None] < HIDDEN), other=0.0)
            logits = tl.dot(left, right, logits)
        if bias is not None:
            logits += tl.load(bias + row, mask=row < rows, other=0.0).to(tl.float32)
        # Only a token's own candidates change, so that its logits do not depend on the other tokens.
        mine = _is_candidate(out, norms, stats, row, token, rows, tokens, ROUNDING)
        tl.debug_barrier()  # threads that share an element all read it before one of them overwrites it
        tl.store(out + token * rows + row, logits.to(out.dtype.element_ty), mask=mine)
        start += tl.num_programs(0) * ROWS


def exact_product(
    x: torch.Tensor, head: Int8Head, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, vocabulary: int
) -> torch.Tensor:
    """Write the logits to ``out``, and return how many rows were recomputed, as a tensor."""
    tokens, rows = out.shape
    count, chosen = x.new_empty(1, dtype=torch.int32), x.new_empty(rows, dtype=torch.int32)
    logits = out, head.norms, product(x, head, bias, out, count), tokens, rows
    overlap = tiles.hopper_or_later()
    common = {"ROUNDING": torch.finfo(out.dtype).eps / 2, "OVERLAP": overlap, "launch_pdl": overlap}

    height = max(triton.next_power_of_2(tokens), 4)
    band = min(height, 16)  # wide tiles make few atomic updates
    grid = triton.cdiv(vocabulary, SCAN_ELEMENTS // band), triton.cdiv(tokens, band)
    _bound[grid](*logits, vocabulary, TOKENS=band, ROWS=SCAN_ELEMENTS // band, num_warps=SCAN_WARPS, **common)
    width = SCAN_ELEMENTS // height
    _select[(triton.cdiv(rows, width),)](
        *logits, chosen, count, TOKENS=height, ROWS=width, num_warps=SCAN_WARPS, **common
    )

    tile = tiles.recompute_tile(tokens)
    _recompute[(PROGRAMS_PER_MULTIPROCESSOR * tiles.multiprocessors(x.device),)](
        *logits,
        chosen,
        count,
        x,
        weight,
        bias,
        x.stride(0),
        weight.stride(0),
        head.hidden,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **common,
    )
    return count
