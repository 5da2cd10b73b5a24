"""Attention in NumPy."""

import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnmask._arrays import HOST, Array, wide_dtype
from attnmask._backends import blocks, portable
from attnmask._backends.on_numpy.exponentials import (
    IN_CACHE,
    keep_bits,
    live_cells,
    odd_rows,
    run_blocks,
)
from attnmask._backends.walk import Block, fit
from attnmask._layout.cells import cells
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Stencils, scattered, whole_stencil
from attnmask._layout.vectors import Vectors

_SERIAL = 1 << 18  # OpenBLAS runs a product of up to this many terms on the calling thread
_FEW = 1 << 19  # terms that are done sooner than planned


@functools.cache
def _exponential() -> tuple[np.ufunc, float]:
    """The quicker of exp and exp2, and the factor that its scores need.

    exp2 takes half the time where NumPy vectorises it, which is on Linux with AVX-512.
    """
    loops = np.lib.introspect.opt_func_info("^exp2$").get("exp2", {}).values()
    if sys.platform == "linux" and any("baseline" not in loop["current"] for loop in loops):
        return np.exp2, math.log2(math.e)
    return np.exp, 1.0


def _pieces(live: Sequence[slice], side: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Live keys as `(start, stop, step)`: about `most` keys, in products of `step <= side` keys."""
    for span in live:
        length = span.stop - span.start
        fewest = -(-length // side)
        step = next((length // n for n in range(fewest, fewest + 3) if length % n == 0), side)
        whole, stride = span.stop - length % step, max(most // step, 1) * step
        for start in range(span.start, whole, stride):
            yield start, min(start + stride, whole), step
        if whole < span.stop:
            yield whole, span.stop, span.stop - whole


def _sums(queries: Array, k: Array, v: Array, block: Block, stencils: Stencils) -> Any:
    """Each row's sum of weights and of weighted values. `queries` is `(..., width, group, rows)`.

    Products are kept small, so that they run in cache on this thread, beside the exponentials.
    """
    _, plan, band = block
    (*lead, width, group, height), dtype = queries.shape, queries.dtype
    rows = group * height
    total: Array = None
    mixed: Array = None
    queries = queries.reshape(*lead, 1, width, rows)
    live, how = band.live, (dtype.itemsize, True)
    if scattered(band):
        k, v = (portable.gather(np, x, live) for x in (k, v))
        live = (slice(0, band.width),)
        keeps = [(live[0], keep_bits(stencils.packed(plan, band), *how))]
    else:
        keeps = [
            (x, stencils.converted(plan, band.rows, x, keep_bits, *how)) for x, _ in band.mixed
        ]
    tests = [(columns, fit(keep, block, 5)) for columns, keep in keeps]
    side = max(_SERIAL // (rows * max(width, v.shape[-1])), 16)
    for start, stop, step in _pieces(live, side, IN_CACHE // (rows * lead[0] * lead[1])):
        keys = k[:, :, start:stop].astype(dtype, copy=False).reshape(*lead, -1, step, width)
        values = v[:, :, start:stop].astype(dtype, copy=False).reshape(*keys.shape[:-1], -1)
        weights = np.matmul(keys, queries, order="C")  # or reshaping it would mask a copy
        _exponential()[0](weights, out=weights)
        for columns, keep in tests:
            first, last = max(columns.start, start), min(columns.stop, stop)
            if first < last:
                bits = weights.view(keep.dtype).reshape(*lead, -1, group, height)
                part, left = bits[:, :, first - start : last - start], columns.start
                part &= keep if keep.shape[-3] == 1 else keep[..., first - left : last - left, :, :]
        sums = np.ones(stop - start, dtype) @ weights.reshape(*lead, -1, rows)
        products = weights.mT @ values
        products = products[:, :, 0] if step == stop - start else np.add.reduce(products, axis=2)
        if total is None:
            total, mixed = sums, products
        else:
            total += sums
            mixed += products
    return total, mixed


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    if q.itemsize > 8:
        with np.errstate(all="ignore"):
            return portable.attention(q, k, v, grid, scale)
    dtype = np.dtype(wide_dtype(np, q.dtype)).type
    output, lse = np.empty((*q.shape[:3], v.shape[3]), q.dtype), np.empty(q.shape[:3], dtype)
    few = q.size * grid.kv_len <= _FEW and k.size <= _FEW // 8
    (_at_once if few else _by_blocks)(q, k, v, grid, scale, output, lse)
    return output, lse


def _finish(total: Array, mixed: Array, output: Array, lse: Array) -> Array:
    """Write the results of rows with these sums, and return the `odd_rows`."""
    total, mixed = total.reshape(lse.shape), mixed.reshape(output.shape)
    np.divide(mixed, total[..., None], output, casting="unsafe")
    np.log(total, lse)
    return odd_rows(total, mixed)


def _redo(odd: Array, output: Array, lse: Array, *arguments: Any) -> None:
    for result, safe in zip((output, lse), blocks.attend(np, *arguments), strict=True):
        result[odd] = safe.reshape(result.shape)[odd]


@np.errstate(all="ignore")
def _at_once(
    q: Array, k: Array, v: Array, grid: Grid, scale: float, output: Array, lse: Array
) -> None:
    queries = np.multiply(q, scale, dtype=lse.dtype).reshape(*k.shape[:2], -1, q.shape[3])
    weights = np.matmul(queries, k.mT, dtype=lse.dtype, order="C")
    np.exp(weights, weights)
    np.copyto(weights.reshape(*lse.shape, -1), 0, where=whole_stencil(grid, HOST, 4))
    total, mixed = np.add.reduce(weights, -1), np.matmul(weights, v, dtype=lse.dtype)
    if (odd := _finish(total, mixed, output, lse)) is not None:
        _redo(odd, output, lse, q, k, v, cells(Vectors(grid, HOST)), scale)


def _by_blocks(
    q: Array, k: Array, v: Array, grid: Grid, scale: float, output: Array, lse: Array
) -> None:
    (batch, heads, q_len, width), kv_heads = q.shape, k.shape[1]
    group, stencils, factor = heads // kv_heads, Stencils(grid, HOST), scale * _exponential()[1]
    q, output, lse = (x.reshape(batch, kv_heads, group, *x.shape[2:]) for x in (q, output, lse))

    @np.errstate(all="ignore")
    def work(some: Sequence[Block]) -> None:
        for block in some:
            lead, _, band = block
            index = (*lead, slice(None), band.rows)
            if not band.live:
                output[index], lse[index] = 0, -np.inf
                continue
            own, results = q[index], (output[index], lse[index])
            queries = np.multiply(own.transpose(0, 1, 4, 2, 3), factor, dtype=lse.dtype, order="C")
            total, mixed = _sums(queries, k[lead], v[lead], block, stencils)
            if (odd := _finish(total, mixed, *results)) is not None:
                keys, values = (portable.gather(np, x[lead], band.live) for x in (k, v))
                own = own.reshape(len(own), -1, *own.shape[3:])
                _redo(odd, *results, own, keys, values, live_cells(grid, block), scale)

    schedule = plans(grid, max(64 // group, 16), batch * heads * width // 16)
    cost = 4 + width // min(q_len * group, 16)  # with few rows, reading the keys dominates
    run_blocks(work, schedule, (batch, kv_heads), group, cost)
