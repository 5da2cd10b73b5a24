"""The operations in the array API alone: for any library, and for any compiler to fuse."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from attnmask._arrays import Array, Target, entered, host_values, target_of
from attnmask._backends import blocks
from attnmask._layout.cells import EVERY, aligned, cells, cells_at
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, plans
from attnmask._layout.vectors import Vectors

_HEIGHT = 128


def build(grid: Grid, target: Target) -> Array:
    xp, shape = target.xp, grid.shape
    # Allocated first, so that a mask too large fails before any work.
    result = xp.ones(shape, dtype=xp.bool, device=target.device)
    return result & aligned(xp, cells(Vectors(grid, target)), len(shape))


def visible_in(scores: Array, grid: Grid) -> tuple[Any, Array]:
    """The namespace of `scores`, and the mask's cells beside them, aligned to their axes."""
    target = target_of(scores)
    return target.xp, aligned(target.xp, cells(Vectors(grid, target)), scores.ndim)


def deliver(result: Array, out: Array) -> Array:
    """`result`, written to `out` if there is one."""
    if out is None:
        return result
    out[...] = result
    return out


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    xp, visible = visible_in(scores, grid)
    return deliver(blocks.keep(xp, visible, scores, fill), out)


def bias(
    grid: Grid, target: Target, dtype: Any, fill: float, apply: Callable[..., Array] = apply
) -> Array:
    """Masked zeros. A backend may bring its own `apply`."""
    with entered(target):
        zero = target.xp.zeros((), dtype=dtype, device=target.device)
        return apply(target.xp.broadcast_to(zero, grid.shape), grid, fill, None)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    xp, visible = visible_in(scores, grid)
    return deliver(blocks.softmax(xp, scores, visible), out)


def check_out(scores: Array, out: Array) -> None:
    """The standard shows no addresses. Results are complete before they are written, so any do."""


def gather(xp: Any, x: Array, ranges: Sequence[slice], axis: int = -2) -> Array:
    """Ranges of the last or the second last axis, side by side; a view if there is just one."""
    parts = [x[..., span] if axis == -1 else x[..., span, :] for span in ranges]
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=axis)


def band_cells(vectors: Vectors, band: Band, batch: slice = EVERY) -> Array:
    """The cells of a band's live keys."""

    def cut(vector: Array, axis: str) -> Array:
        return vector[:, band.rows] if axis == "q" else gather(vectors.xp, vector, band.live, -1)

    return cells_at(vectors, cut, batch=batch)


def nothing_seen(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """The output and log-sum-exp of queries that see no key. Their gradients are zeros."""
    xp = target_of(q).xp
    no_values = xp.sum(v[:, :, :0, :], axis=(1, 2), keepdims=True)
    no_scores = xp.sum(q[..., :0], axis=-1, keepdims=True) + xp.sum(k[:, :, :0, :])
    return no_values + no_scores, blocks.widened(xp, no_scores[..., 0]) - math.inf


def dense_attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    """Attention as one expression over all cells."""
    target = target_of(q)
    output, lse = blocks.attend(target.xp, q, k, v, cells(Vectors(grid, target)), scale)
    return target.xp.astype(output, q.dtype, copy=False), lse


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    if not grid.static:
        return dense_attention(q, k, v, grid, scale)
    target = target_of(q)
    xp, vectors = target.xp, Vectors(grid, target)
    (plan,) = plans(grid, _HEIGHT, q.shape[0] * q.shape[1] * q.shape[3], by_row=False)
    outputs, lses = [], []
    for band in plan.bands:
        queries = q[:, :, band.rows, :]
        if band.live:
            keys, values = gather(xp, k, band.live), gather(xp, v, band.live)
            output, lse = blocks.attend(xp, queries, keys, values, band_cells(vectors, band), scale)
        else:
            output, lse = nothing_seen(queries, k, v)
        outputs.append(xp.astype(output, q.dtype, copy=False))
        lses.append(lse)
    return xp.concat(outputs, axis=2), xp.concat(lses, axis=2)


def merge(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Join results over disjoint sets of keys."""
    library, xp, _ = target_of(outputs[0])
    stacked = blocks.widened(xp, xp.stack(lses))
    weights, total, lse = blocks.exponentials(xp, stacked, axis=0)
    weights = (weights / total)[..., None]
    known = None if library == "dask" else host_values(stacked)  # reading would compute it
    if known is None or (known == -math.inf).any():  # other kernels leave NaN in an empty row
        filled = stacked[..., None] != -math.inf
        outputs = [blocks.keep(xp, filled[i, ...], output) for i, output in enumerate(outputs)]
    merged = outputs[0] * weights[0, ...]
    for i in range(1, len(outputs)):
        merged = merged + outputs[i] * weights[i, ...]
    return xp.astype(merged, outputs[0].dtype, copy=False), lse
