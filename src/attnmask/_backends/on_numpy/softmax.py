"""Softmax in NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnmask._arrays import HOST, Array, wide_dtype
from attnmask._backends import blocks, portable
from attnmask._backends.on_numpy.exponentials import keep_bits, live_cells, odd_rows, run_blocks
from attnmask._backends.walk import Block, fit, live_rows, places
from attnmask._layout.cells import aligned
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Stencils, whole_stencil

_FEW = 1 << 14  # cells that are done sooner than planned


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    dtype = np.dtype(wide_dtype(np, scores.dtype)).type
    if scores.itemsize > 8:
        with np.errstate(all="ignore"):
            return portable.softmax(scores, grid, out)
    if out is None:
        out = np.empty(scores.shape, scores.dtype)
    (_at_once if scores.size <= _FEW else _by_blocks)(scores, grid, out, dtype)
    return out


@np.errstate(all="ignore")
def _at_once(scores: Array, grid: Grid, out: Array, dtype: Any) -> None:
    weights, hidden = np.exp(scores, dtype=dtype), whole_stencil(grid, HOST, scores.ndim)
    np.copyto(weights, 0, where=hidden)
    total = np.add.reduce(weights, -1)
    if (odd := odd_rows(total)) is not None:
        _redo(weights, total, odd, scores, ~hidden)
    np.divide(weights, total[..., None], out, casting="unsafe")


def _redo(weights: Array, total: Array, odd: Array, scores: Array, visible: Array) -> None:
    visible = np.broadcast_to(visible, weights.shape)
    weights[odd], total[odd] = blocks.softmax(np, scores[odd], visible[odd]), 1


def _by_blocks(scores: Array, grid: Grid, out: Array, dtype: Any) -> None:
    lead, stencils = scores.shape[:-2], Stencils(grid, HOST)

    @np.errstate(all="ignore")
    def work(some: Sequence[Block]) -> None:
        for block, source, target in live_rows(out, scores, some):
            _, plan, band = block
            packed = np.empty((*source.shape[:-1], band.width), dtype)
            for columns, place in places(band):
                np.exp(source[..., columns], out=packed[..., place], dtype=dtype)
            for columns, place in band.mixed:
                keep = stencils.converted(
                    plan, band.rows, columns, keep_bits, packed.itemsize, False
                )
                bits = packed[..., place].view(keep.dtype)
                bits &= fit(keep, block, bits.ndim)
            total = np.einsum("...k->...", packed)
            if (odd := odd_rows(total)) is not None:
                visible = aligned(np, live_cells(grid, block), packed.ndim)
                _redo(packed, total, odd, portable.gather(np, source, band.live, -1), visible)
            for columns, place in places(band):
                np.divide(
                    packed[..., place], total[..., None], target[..., columns], casting="unsafe"
                )

    run_blocks(work, plans(grid, 64, 4 * math.prod(lead)), lead, 1, 4)
