"""Softmax and attention in NumPy.

Subtracting each row's maximum costs two passes, and ordinary scores do not need it. So blocks are
exponentiated as they are, and a row whose sum shows overflow, underflow or a NaN is taken from the
portable form instead. The choice is made row by row, so no row's bits depend on another's scores.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnmask._arrays import HOST, Array, wide_dtype
from attnmask._backends import blocks, portable
from attnmask._backends.on_numpy.threads import share, thread_count
from attnmask._backends.walk import Block, cut, fit, live_rows, places
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Plan, plans
from attnmask._layout.stencil import Stencils, scattered
from attnmask._layout.vectors import Vectors

_IN_CACHE = 1 << 17  # cells in a block
_LEAST_SUM = 1e-10
_SERIAL = 1 << 18  # OpenBLAS runs a product of up to this many terms on the calling thread


def _keep_bits(hidden: np.ndarray, size: int, by_key: bool) -> Array:
    """All ones where visible, to be and-ed with the bits of weights."""
    bits = np.subtract(hidden.mT if by_key else hidden, 1, dtype=f"i{size}", order="C")
    return bits[:, :, None, :] if by_key else bits


def _cells(grid: Grid, block: Block) -> Array:
    """A block's live cells, for the portable form."""
    visible = portable.band_cells(Vectors(grid, HOST), block.band, block.plan.row)
    return visible if len(visible) == 1 else visible[block.lead[0]]


def _run(work: Any, schedule: Sequence[Plan], lead: Sequence[int], group: int, cost: int) -> None:
    """Share out blocks that stay in cache. One cell takes as long as copying `cost` cells."""
    live = sum((b.rows.stop - b.rows.start) * b.width for plan in schedule for b in plan.bands)
    cells = live * math.prod(lead) * group // len(schedule)
    threads = thread_count(cells * cost)
    budget = min(2 * _IN_CACHE, cells // threads + 1) // group
    share(work, cut(schedule, lead, budget), threads)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    dtype = np.dtype(wide_dtype(np, scores.dtype))
    if dtype.itemsize > 8:
        with np.errstate(all="ignore"):
            return portable.softmax(scores, grid, out)
    if out is None:
        out = np.empty(scores.shape, scores.dtype)
    lead, stencils, size = scores.shape[:-2], Stencils(grid, HOST), dtype.itemsize

    @np.errstate(all="ignore")
    def work(some: Sequence[Block]) -> None:
        for block, source, target in live_rows(out, scores, some):
            _, plan, band = block
            packed = np.empty((*source.shape[:-1], band.width), dtype.type)
            for columns, place in places(band):
                np.exp(source[..., columns], out=packed[..., place], dtype=dtype.type)
            for columns, place in band.mixed:
                keep = stencils.converted(plan, band.rows, columns, _keep_bits, size, False)
                bits = packed[..., place].view(keep.dtype)
                bits &= fit(keep, block, bits.ndim)
            total = np.einsum("...k->...", packed)
            if not _LEAST_SUM <= total.min() <= total.max() < math.inf:
                odd = ~((total >= _LEAST_SUM) & (total < math.inf))
                visible = _cells(grid, block)
                visible = visible.reshape(-1, *[1] * (packed.ndim - 3), *visible.shape[1:])
                visible = np.broadcast_to(visible if lead else visible[0], packed.shape)
                rows = portable.gather(np, source, band.live, -1)[odd]
                packed[odd], total[odd] = blocks.softmax(np, rows, visible[odd]), 1
            for columns, place in places(band):
                np.divide(
                    packed[..., place], total[..., None], target[..., columns], casting="unsafe"
                )

    schedule = plans(grid, 64, 4 * math.prod(lead))
    _run(work, schedule, lead, 1, 4)
    return out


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
        keeps = [(live[0], _keep_bits(stencils.packed(plan, band), *how))]
    else:
        keeps = [
            (x, stencils.converted(plan, band.rows, x, _keep_bits, *how)) for x, _ in band.mixed
        ]
    tests = [(columns, fit(keep, block, 5)) for columns, keep in keeps]
    side = max(_SERIAL // (rows * max(width, v.shape[-1])), 16)
    for start, stop, step in _pieces(live, side, 2 * _IN_CACHE // (rows * lead[0] * lead[1])):
        keys = k[:, :, start:stop].astype(dtype, copy=False).reshape(*lead, -1, step, width)
        values = v[:, :, start:stop].astype(dtype, copy=False).reshape(*keys.shape[:-1], -1)
        weights = np.matmul(keys, queries, order="C")  # or reshaping it would mask a copy
        np.exp(weights, out=weights)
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
    (batch, heads, q_len, width), kv_heads = q.shape, k.shape[1]
    dtype, group = np.dtype(wide_dtype(np, q.dtype)).type, heads // kv_heads
    if q.itemsize > 8:
        with np.errstate(all="ignore"):
            return portable.attention(q, k, v, grid, scale)
    grouped, stencils = q.reshape(batch, kv_heads, group, q_len, width), Stencils(grid, HOST)
    output = np.empty((*grouped.shape[:-1], v.shape[-1]), q.dtype)
    lse = np.empty(grouped.shape[:-1], dtype)

    @np.errstate(all="ignore")
    def work(some: Sequence[Block]) -> None:
        for block in some:
            lead, _, band = block
            index = (*lead, slice(None), band.rows)
            if not band.live:
                output[index], lse[index] = 0, -np.inf
                continue
            own = grouped[index]
            queries = np.multiply(own.transpose(0, 1, 4, 2, 3), scale, dtype=dtype, order="C")
            total, mixed = _sums(queries, k[lead], v[lead], block, stencils)
            total, mixed = total.reshape(own.shape[:-1]), mixed.reshape(*own.shape[:-1], -1)
            np.divide(mixed, total[..., None], out=output[index], casting="unsafe")
            np.log(total, out=lse[index])
            if not (total.min() >= _LEAST_SUM and math.isfinite(total.max() + mixed.sum())):
                odd = ~((total >= _LEAST_SUM) & np.isfinite(total) & np.isfinite(mixed).all(-1))
                keys, values = (portable.gather(np, x[lead], band.live) for x in (k, v))
                own = own.reshape(len(own), -1, *own.shape[3:])
                safe = blocks.attend(np, own, keys, values, _cells(grid, block), scale)
                output[index][odd] = safe[0].reshape(mixed.shape)[odd]
                lse[index][odd] = safe[1].reshape(odd.shape)[odd]

    schedule = plans(grid, max(64 // group, 16), batch * heads * width // 16)
    cost = 4 + width // min(q_len * group, 16)  # with few rows, reading the keys dominates
    _run(work, schedule, (batch, kv_heads), group, cost)
    return output.reshape(batch, heads, q_len, -1), lse.reshape(batch, heads, q_len)
