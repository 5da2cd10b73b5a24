"""Attention on an accelerator: SDPA's kernels with a flag, or over stacked bands with a bias.

An engine for `autograd` and `graph`. It reads no value, so it cannot check for a hidden NaN
afterwards as the CPU engine does: it zeroes unseen keys and idle queries beforehand.
"""

import contextlib
import math
from typing import Any

import torch
from torch.nn.functional import pad

from attnmask._arrays import Array, target_of, wide_dtype
from attnmask._backends import blocks, stacked
from attnmask._backends.on_torch import fused
from attnmask._layout.cells import cells
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors


def no_autocast(x: Array) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _fusable(q: Array) -> bool:
    fits = max(q.shape[:2]) < 1 << 16  # the batch and the heads are axes of a launch
    return fits and q.dtype is not torch.float64 and fused.has_kernels(q.device)


def flag(grid: Grid) -> tuple[slice, bool] | None:
    """A range of keys and an `is_causal` that say it all, if there are such."""
    if grid.diagonals is None:
        return None
    (low, high), last = grid.diagonals, grid.q_len - 1
    start, stop = max(low, 0), min(high + last + 1, grid.kv_len)
    if start >= stop or low + last > start:
        return None
    if high + 1 >= stop:
        return slice(start, stop), False
    return (slice(start, stop), True) if high == start and stop - start == grid.q_len else None


def _cleaned(q: Array, k: Array, v: Array, visible: Array) -> list[Array]:
    """q, k, v, their bias and the rows that see a key. Idle rows are left open, to stay finite."""
    asking, seen = visible.any(2, keepdim=True), visible.any(1)[:, None, :, None]
    bias = fused.bias_from(~visible & asking, q, k)
    asking = asking[:, None]
    return [q.where(asking, 0), k.where(seen, 0), v.where(seen, 0), bias, asking]


def _attend(xp: Any, q: Array, k: Array, v: Array, visible: Array, scale: float) -> Any:
    if not _fusable(q):
        return blocks.attend(xp, q, k, v, visible, scale)
    q, k, v, bias, asking = _cleaned(q, k, v, visible)
    output, lse = fused.forward(q, k, v, bias, False, scale)
    return output.where(asking, 0), lse.where(asking[..., 0], -math.inf)


def _attend_backward(inputs: list[Array], rows: list[Any], visible: Array, scale: float) -> Any:
    q, k, v = inputs
    if not _fusable(q):
        xp = target_of(q).xp
        return blocks.attend_backward(xp, q, k, v, visible, scale, blocks.row_terms(xp, *rows))
    q, k, v, bias, asking = _cleaned(q, k, v, visible)
    rows = [x if x is None else x.where(asking if x.ndim == 4 else asking[..., 0], 0) for x in rows]
    return fused.backward(q, k, v, rows, bias, False, scale)


def forward(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    with no_autocast(q):
        if _fusable(q) and (exact := flag(grid)):
            keys, causal = exact
            output, lse = fused.forward(q, k[:, :, keys], v[:, :, keys], None, causal, scale)
        else:
            output, lse = stacked.attention(q, k, v, grid, scale, _attend)
    return output.detach(), lse.detach()  # autograd forbids writing to a result that is a view


def backward(
    q: Array,
    k: Array,
    v: Array,
    output: Array,
    lse: Array,
    d_output: Array,
    d_lse: Array,
    grid: Grid,
    scale: float,
) -> list[Array]:
    """The gradients of q, k and v. Either incoming gradient may be None."""
    rows = [output, lse, torch.zeros_like(output) if d_output is None else d_output, d_lse]
    with no_autocast(q):
        if _fusable(q) and (exact := flag(grid)):
            keys, causal = exact
            grads = fused.backward(q, k[:, :, keys], v[:, :, keys], rows, None, causal, scale)
            if grads[1].shape != k.shape:
                grads[1:] = [pad(x, (0, 0, keys.start, grid.kv_len - keys.stop)) for x in grads[1:]]
        elif (sizes := stacked.sizes_of(grid)) is None:
            grads = _attend_backward([q, k, v], rows, cells(Vectors(grid, target_of(q))), scale)
        elif sizes.stacks:
            stacks = stacked.Stacks(grid, sizes, target_of(q))
            grads = _stacked_backward([q, k, v], rows, stacks, scale)
        else:
            grads = [torch.zeros_like(x) for x in (q, k, v)]
    return [grad.to(q.dtype) for grad in grads]


def _stacked_backward(
    inputs: list[Array], rows: list[Any], stacks: stacked.Stacks, scale: float
) -> list[Array]:
    """Bands share keys, so their gradients are summed, in float32 or better."""

    def of_queries(x: Array, queries: Array) -> Array:
        if x is None or x.ndim == 4:
            return x if x is None else stacks.take(stacks.by_token(x), queries)
        return of_queries(x[..., None], queries)[..., 0]

    tables, wide = [stacks.by_token(x) for x in inputs], wide_dtype(torch, inputs[0].dtype)
    d_queries, sums = [], [x.new_zeros(x.shape, dtype=wide) for x in tables[1:]]
    for queries, keys, visible in stacks:
        parts = list(map(stacks.take, tables, (queries, keys, keys)))
        d_q, *grads = _attend_backward(
            parts, [of_queries(x, queries) for x in rows], visible, scale
        )
        d_queries.append(d_q)
        for total, grad in zip(sums, grads, strict=True):
            total.index_add_(0, keys.flatten(), grad.transpose(1, 2).flatten(0, 1).to(wide))
    return [stacks.join(d_queries, inputs[0])] + [
        total.unflatten(0, (-1, x.shape[2])).transpose(1, 2).reshape(x.shape)
        for total, x in zip(sums, inputs[1:], strict=True)
    ]
