"""Building masks and applying them to NumPy scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnmask._arrays import HOST, Array, Target, bits_of
from attnmask._backends import portable
from attnmask._backends.arguments import Memory, check_distinct_cells, check_overlap
from attnmask._backends.drawing import draw
from attnmask._backends.on_numpy.threads import share, thread_count
from attnmask._backends.walk import Block, cut, fit, paint, unplanned
from attnmask._layout.diagonals import clipped, diagonal_stencil
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Stencils, whole_stencil
from attnmask._layout.strokes import COPY, FILL, strokes

_SMALL = 1 << 16  # cells that one masked copy covers sooner than a plan does
_TASK = 1 << 21  # cells in one step of a thread: fewer, and the threads queue for the GIL
_IN_CACHE = 1 << 17  # cells that several passes can share
_FEW = 1 << 13  # cells that `where` covers sooner than bit operations do


def build(grid: Grid, target: Target) -> Array:
    q_len, kv_len = grid.q_len, grid.kv_len
    if grid.diagonals is not None and q_len > 1 and 0 < q_len * kv_len <= _SMALL:
        return ~diagonal_stencil(q_len, kv_len, *grid.diagonals)
    out = np.empty(grid.shape, bool)
    draw(out, grid, target)
    return out


def bias(grid: Grid, target: Target, dtype: Any, fill: float) -> Array:
    if dtype.itemsize > 8:
        return portable.bias(grid, target, dtype, fill, apply)
    out, bits = np.empty(grid.shape, dtype), bits_of(fill, dtype)
    draw(out.view(bits.dtype), grid, target, bits)
    return out


def check_out(scores: Array, out: Array) -> None:
    flags = out.flags
    if not flags.c_contiguous:
        check_distinct_cells(out.shape, out.strides)
    if not flags.writeable:
        raise ValueError("out is read-only; leave out= out to get a new array")
    if out is not scores and np.may_share_memory(scores, out):
        check_overlap(
            *[Memory(x.ctypes.data, x.shape, x.strides, x.itemsize) for x in (scores, out)]
        )


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    diagonals, q_len, kv_len = grid.diagonals, grid.q_len, grid.kv_len
    if diagonals is not None and (q_len == 1 or 0 < scores.size <= _SMALL):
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
            out[..., high + 1 if high >= 0 else 0 :] = fill
        return out
    if unplanned(grid, scores.size) and (diagonals is None or kv_len <= 64):
        return _select(out, scores, whole_stencil(grid, HOST, scores.ndim), fill)
    if out is None:
        out = _result_for(scores)
    if not scores.size:
        return out
    if diagonals is not None and scores.flags.c_contiguous and out.flags.c_contiguous:
        _apply_strokes(out, scores, *diagonals, fill)
    elif diagonals is not None and scores.mT.flags.c_contiguous and out.mT.flags.c_contiguous:
        mirrored = out.mT
        source = mirrored if scores is out else scores.mT
        _apply_strokes(mirrored, source, -diagonals[1], -diagonals[0], fill)
    else:
        _apply_blocks(out, scores, grid, fill)
    return out


def _result_for(scores: Array) -> Array:
    transposed = not scores.flags.c_contiguous and scores.mT.flags.c_contiguous
    return np.empty_like(scores, order="K" if transposed else "C")


def _select(out: Array, scores: Array, hidden: Array, fill: float) -> Array:
    """Mask every cell. In all but tiny arrays, bit operations in cache are quicker than `where`."""
    if scores.size <= _FEW or scores.itemsize > 8:
        if out is None:
            return np.where(hidden, scores.dtype.type(fill), scores)
        np.copyto(out, scores)
        np.copyto(out, fill, "unsafe", hidden)
        return out
    out = _result_for(scores) if out is None else out
    if out.strides[-2] < out.strides[-1]:  # transposed: lay the stencil out the same way
        hidden = np.ascontiguousarray(hidden.mT).mT
    bits, batched = bits_of(fill, scores.dtype), hidden.ndim > 2
    source, target = scores.view(bits.dtype), out.view(bits.dtype)
    step = max(_IN_CACHE * len(out) // out.size, 1) if out.ndim > 2 else len(out)
    keep = None if batched else np.subtract(hidden, 1, dtype=bits.dtype)

    def work(starts: Sequence[int]) -> None:
        for start in starts:
            rows = slice(start, start + step)
            part = np.bitwise_xor(source[rows], bits, target[rows])
            part &= np.subtract(hidden[rows], 1, dtype=bits.dtype) if batched else keep
            part ^= bits

    share(work, range(0, len(out), step), thread_count(2 * out.size))
    return out


def _apply_blocks(out: Array, scores: Array, grid: Grid, fill: float) -> None:
    lead, threads, stencils = scores.shape[:-2], thread_count(scores.size), Stencils(grid, HOST)

    def blank(part: Array, block: Block, columns: slice) -> None:
        hidden = stencils.hidden(block.plan, block.band.rows, columns)
        np.copyto(part, fill, "unsafe", fit(hidden, block, part.ndim))

    count = math.prod(lead)
    blocks = cut(plans(grid, 128 if count < 4 else 64, count), lead, _TASK // 2)
    share(lambda some: paint(out, scores, some, fill, blank), blocks, threads)


def _apply_strokes(out: Array, scores: Array, low: int, high: int, fill: float) -> None:
    (q_len, kv_len), dtype, size = out.shape[-2:], out.dtype, out.itemsize
    cells, copy = q_len * kv_len, scores is not out
    count = out.size // cells
    line = np.full(kv_len, fill, dtype)  # copying a row is quicker than filling with a number
    matrices, rows = max(_TASK // cells, 1), max(_TASK // kv_len // 256, 1) * 256

    def work(tasks: Sequence[tuple[int, int]]) -> None:
        for first, top in tasks:
            area = clipped(min(rows, q_len - top), kv_len, low + top, high + top)
            start, taken = first * cells + top * kv_len, min(matrices, count - first)
            for action, offset, shape, steps, stencil in strokes(area, (128, 32), copy):
                where = ((start + offset) * size, (cells * size, *[step * size for step in steps]))
                part = np.ndarray((taken, *shape), dtype, out, *where)
                if action == COPY:
                    part[...] = np.ndarray(part.shape, dtype, scores, *where)
                elif action == FILL:
                    part[...] = line[: shape[-1]]
                elif stencil:
                    np.copyto(part, line[0], where=diagonal_stencil(*stencil))

    tasks = [(i, top) for i in range(0, count, matrices) for top in range(0, q_len, rows)]
    share(work, tasks, thread_count(out.size))
