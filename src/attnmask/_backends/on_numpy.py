"""NumPy: copy and fill whole rectangles, and work in place on blocks that stay in cache."""

import math
from collections.abc import Sequence

import numpy as np

from attnmask._arrays import HOST, Array, Target, wide_dtype
from attnmask._backends import portable
from attnmask._backends.arguments import Memory, check_distinct_cells, check_overlap
from attnmask._backends.threads import share, thread_count
from attnmask._backends.walk import Block, Brush, cut, draw, paint, transform_rows
from attnmask._layout.grid import Grid
from attnmask._layout.plan import banded_plans, plans
from attnmask._layout.stencil import Stencils, diagonal_stencil

_SMALL = 96 * 96  # matrices up to this size are masked in one step
_IN_CACHE = 1 << 17  # cells


def build(grid: Grid, target: Target) -> Array:
    size = (grid.q_len, grid.kv_len)
    if grid.diagonals is not None and 0 < size[0] * size[1] <= _SMALL:
        return ~diagonal_stencil(*size, *grid.diagonals)
    out = np.empty(size if grid.batch is None else (grid.batch, 1, *size), dtype=bool)
    draw(out, grid, target)
    return out


def check_out(scores: Array, out: Array) -> None:
    if not out.flags.writeable:
        raise ValueError("out is read-only; leave out= out to get a new array")
    if not out.flags.c_contiguous:
        check_distinct_cells(out.shape, out.strides)
    if out is not scores and np.may_share_memory(scores, out):
        check_overlap(
            *[Memory(x.ctypes.data, x.shape, x.strides, x.itemsize) for x in (scores, out)]
        )


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    diagonals, q_len, kv_len = grid.diagonals, grid.q_len, grid.kv_len
    if diagonals is not None and (q_len == 1 or 0 < q_len * kv_len <= _SMALL):
        if out is None:
            out = scores.copy()
        elif out is not scores:
            out[...] = scores
        low, high = diagonals
        if q_len > 1:
            np.copyto(out, fill, "unsafe", diagonal_stencil(q_len, kv_len, low, high))
            return out
        if low > 0:
            out[..., :low] = fill
        if high + 1 < kv_len:
            out[..., max(high + 1, 0) :] = fill
        return out
    if out is None:
        out = np.empty(scores.shape, scores.dtype)
    if scores.size:
        lead, threads = scores.shape[:-2], thread_count(scores.size)
        schedule = plans(grid, 64, math.prod(lead))
        brush = Brush(Stencils(grid, HOST), fill)
        blocks = cut(schedule, lead, 2 * _IN_CACHE if scores.size > 1 << 21 else None)
        share(lambda some: paint(out, scores, some, brush), blocks, threads)
    return out


def _exponentiate(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`blocks.exponentials` in place. Gives each row's sum (1 for a row of -inf) and maximum."""
    top = np.maximum.reduce(scores, axis=-1, keepdims=True)
    empty = top == -np.inf
    scores -= np.where(empty, 0, top)
    np.exp(scores, out=scores)
    return np.einsum("...k->...", scores)[..., None] + empty, top


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    if out is None:
        out = np.empty(scores.shape, scores.dtype)
    lead, dtype, stencils = scores.shape[:-2], wide_dtype(np, scores.dtype), Stencils(grid, HOST)
    hide, clear = Brush(stencils, -math.inf), Brush(stencils, 0.0)

    def normalize(packed: np.ndarray, block: Block) -> None:
        hide.blank_packed(packed, block)
        total, _ = _exponentiate(packed)
        packed /= total
        if np.isnan(total).any():
            clear.blank_packed(packed, block)

    def work(blocks: Sequence[Block]) -> None:
        with np.errstate(all="ignore"):
            transform_rows(out, scores, blocks, lambda shape: np.empty(shape, dtype), normalize)

    schedule = plans(grid, 64, 4 * math.prod(lead))
    share(work, cut(schedule, lead, _IN_CACHE), thread_count(4 * scores.size))
    return out


@np.errstate(all="ignore")
def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    (batch, heads, q_len, width), kv_heads = q.shape, k.shape[1]
    dtype, group = wide_dtype(np, q.dtype), heads // kv_heads
    queries = q.reshape(batch, kv_heads, group, q_len, width)
    output = np.zeros((*queries.shape[:-1], v.shape[-1]), q.dtype)
    lse = np.full(queries.shape[:-1], -np.inf, dtype)
    hide = Brush(Stencils(grid, HOST), -math.inf)
    schedule = banded_plans(grid, batch * heads * width, 64, 256)
    finite = True
    for block in cut(schedule, (batch, kv_heads), 2 * _IN_CACHE // group):
        lead, _, band = block
        if not band.live:
            continue
        index = (*lead, slice(None), band.rows)
        keys, values = (
            portable.gather(np, x[lead], band.live).astype(dtype, copy=False) for x in (k, v)
        )
        scaled = np.multiply(queries[index], scale, dtype=dtype)
        scores = scaled.reshape(*scaled.shape[:2], -1, width) @ keys.mT
        by_head = scores.reshape(*scaled.shape[:-1], -1)
        hide.blank_packed(by_head, block)
        total, top = _exponentiate(by_head)
        mixed = (scores @ values).reshape(*scaled.shape[:-1], -1)
        finite = finite and bool(np.isfinite(mixed).all())
        np.divide(mixed, total, out=output[index], casting="unsafe")
        lse[index] = (top + np.log(total))[..., 0]
    if not finite:  # maybe 0 x NaN from a hidden value, which the portable form never multiplies
        return portable.attention(q, k, v, grid, scale)
    return output.reshape(batch, heads, q_len, -1), lse.reshape(batch, heads, q_len)
