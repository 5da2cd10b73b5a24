"""Applying masks to CPU tensors."""

import functools
import math
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array
from attnmask._backends.on_torch.cpu.select import (
    CPU,
    Brush,
    Selector,
    cached,
    diagonal_selector,
    hidden_cells,
    selector,
)
from attnmask._backends.on_torch.memory import empty
from attnmask._backends.walk import cut, paint, unplanned
from attnmask._layout.cache import BUDGET, CACHE
from attnmask._layout.diagonals import clipped
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Stencils, whole_stencil
from attnmask._layout.strokes import COPY, FILL, strokes

_SMALL = 1 << 15  # cells that one masked_fill covers sooner than a plan does
_WARM = 1 << 25  # below these bytes, one pass in cache beats the many small steps of a plan


@functools.cache
def _minus_inf(dtype: Any) -> Array:
    """`where` takes a tensor sooner than a number."""
    with torch.inference_mode(False):
        return torch.full((), -math.inf, dtype=dtype, device="cpu")


def apply_small(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    """Small inputs and decode steps, in ordinary operations that autograd follows; else None."""
    q_len, kv_len, diagonals, size = grid.q_len, grid.kv_len, grid.diagonals, scores.numel()
    if (
        q_len == 1
        and diagonals
        and (size > 2048 or (diagonals[0] <= 0 <= diagonals[1] + 1 - kv_len))
    ):
        low, high = diagonals
        if out is None:
            out = scores.clone()
        if low > 0:
            out[..., :low].fill_(fill)
        if high + 1 < kv_len:
            out[..., high + 1 if high >= 0 else 0 :].fill_(fill)
        return out
    if not 0 < size <= _SMALL:
        return None
    if diagonals:
        hidden = cached(hidden_cells, q_len, kv_len, *diagonals)
    else:
        hidden = torch.from_numpy(whole_stencil(grid, CPU, scores.ndim))
    if out is None:
        return torch.where(hidden, _minus_inf(scores.dtype) if fill == -math.inf else fill, scores)
    return out.masked_fill_(hidden, fill)


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    diagonals = grid.diagonals
    if diagonals and not scores.is_contiguous() and scores.mT.is_contiguous() and out is None:
        out = empty(scores, scores.mT.shape)
        _apply_strokes(out, scores.mT, -diagonals[1], -diagonals[0], fill)
        return out.transpose_(-1, -2)
    if out is None:
        out = empty(scores, scores.shape)
    if not scores.numel():
        return out
    short = grid.kv_len <= 256 and unplanned(grid, scores.numel())
    if diagonals and not short and scores.is_contiguous() and out.is_contiguous():
        _apply_strokes(out, scores, *diagonals, fill)
        return out
    warm = scores.nbytes < _WARM and math.prod(grid.shape) < BUDGET // 2  # its stencil is kept
    if unplanned(grid, scores.numel()) or (warm and not diagonals and out is not scores):
        return _select(out, scores, grid, fill)
    lead = scores.shape[:-2]
    count = math.prod(lead)
    blocks = cut(plans(grid, 256 if count // (grid.batch or 1) < 4 else 128, count), lead, None)
    paint(out, scores, blocks, fill, Brush(Stencils(grid, CPU), fill).blank)
    return out


def _select(out: Array, scores: Array, grid: Grid, fill: float) -> Array:
    """Mask every cell in one go. A selector pays only if several matrices share it, in cache."""
    key = grid.key
    key = key and (key, scores.ndim, scores.dtype, fill.hex())
    chosen = CACHE.get(key)
    if chosen is None:
        hidden = whole_stencil(grid, CPU, scores.ndim)
        if scores.numel() < 3 * hidden.size or grid.q_len * grid.kv_len > 1 << 17:
            value = scores.new_full((), fill)
            return torch.where(torch.from_numpy(hidden), value, scores.detach(), out=out)
        chosen = selector(hidden, scores.dtype, fill.hex())
        CACHE.keep(key, chosen, chosen.nbytes + grid.key_bytes)
    chosen.select(scores, out)
    return out


def _apply_strokes(out: Array, scores: Array, low: int, high: int, fill: float) -> None:
    (q_len, kv_len), dtype = out.shape[-2:], out.dtype
    cells, source, target = q_len * kv_len, scores.storage_offset(), out.storage_offset()
    count = out.numel() // cells
    area, copy = clipped(q_len, kv_len, low, high), scores is not out
    in_cache = count * cells <= 1 << 22
    if copy and in_cache and area == (q_len, q_len, -q_len, 0):
        _apply_skewed(out, scores, count, q_len, fill)
        return
    heights = (256,) if in_cache else (256, 64)
    for action, offset, shape, steps, stencil in strokes(area, heights, copy):
        view = ((count, *shape), (cells, *steps))
        part = out.as_strided(*view, target + offset)
        if action == COPY:
            part.copy_(scores.as_strided(*view, source + offset))
        elif action == FILL:
            part.fill_(fill)
        else:
            cached(diagonal_selector, stencil, dtype, fill.hex()).select(part, part)


def _skewed_selector(size: int, dtype: Any, fill: str) -> Selector:
    *line, nbytes = selector(np.arange(2 * size) < size - 1, dtype, fill)
    keep, fills = (x.as_strided((size - 1, size + 1), (1, 1)) for x in line)
    return Selector(keep, fills, nbytes)


def _apply_skewed(out: Array, scores: Array, count: int, size: int, fill: float) -> None:
    """A causal square in one operation, since several would pass cached rows between cores.

    Read from its second cell in rows of `size + 1`, cell (i, j) is hidden when `i + j < size - 1`.
    A selector that depends on `i + j` alone is a view of one line.
    """
    cells = size * size
    view = ((count, size - 1, size + 1), (cells, size + 1, 1))
    rest = [x.as_strided(*view, x.storage_offset() + 1) for x in (scores, out)]
    cached(_skewed_selector, size, out.dtype, fill.hex()).select(*rest)
    out.as_strided((count,), (cells,)).copy_(scores.as_strided((count,), (cells,)))
