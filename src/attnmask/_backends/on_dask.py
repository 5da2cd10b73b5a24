"""Dask: results stay lazy, and each chunk goes to the NumPy engine with its part of the mask."""

import functools
import uuid
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from attnmask._arrays import HOST, Array, Target, wide_dtype
from attnmask._backends import on_numpy, portable
from attnmask._layout.grid import Grid
from attnmask._layout.parts import part_of


def _each_chunk(work: Callable[..., Array], grid: Grid, *arrays: Array, **options: Any) -> Array:
    """`work(part, *chunks)` for every chunk of the first array, whose rows are the queries."""
    for x in arrays:
        if type(x._meta) is not np.ndarray:
            raise TypeError(
                f"the chunks of a Dask array must be plain NumPy arrays, got "
                f"{type(x._meta).__name__}; convert them with map_blocks"
            )
    meta = np.empty((0,) * arrays[0].ndim, options.pop("dtype", arrays[0].dtype))
    task = functools.partial(_on_chunk, work, grid, len(arrays) == 1)
    # A name of its own: Dask would otherwise hash the mask, which may be large or hold a function.
    return da.map_blocks(task, *arrays, name=f"attnmask-{uuid.uuid4().hex}", meta=meta, **options)


def _on_chunk(
    work: Callable[..., Array], grid: Grid, scores: bool, *chunks: Array, block_info: Any = None
) -> Array:
    spans = [slice(*span) for span in block_info[0]["array-location"]]
    columns = spans[-1] if scores else slice(0, grid.kv_len)
    return work(part_of(grid, spans[0], spans[-2], columns), *chunks)


def _blank(grid: Grid, dtype: Any) -> Array:
    return da.broadcast_to(da.zeros((), dtype=dtype), grid.shape).rechunk("auto")


def build(grid: Grid, target: Target) -> Array:
    return _each_chunk(lambda part, _: on_numpy.build(part, HOST), grid, _blank(grid, bool))


def bias(grid: Grid, target: Target, dtype: Any, fill: float) -> Array:
    return apply(_blank(grid, dtype), grid, fill, None)


def check_out(scores: Array, out: Array) -> None:
    raise TypeError("Dask arrays are lazy, so out= cannot work; use the returned array")


def apply(scores: Array, grid: Grid, fill: float, out: None) -> Array:
    return _each_chunk(lambda part, x: on_numpy.apply(x, part, fill, None), grid, scores)


def softmax(scores: Array, grid: Grid, out: None) -> Array:
    def work(part: Grid, x: Array) -> Array:
        return on_numpy.softmax(x, part, None) if x.size else x

    return _each_chunk(work, grid, scores.rechunk({-1: -1})).rechunk(scores.chunks)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    def work(part: Grid, q: Array, k: Array, v: Array) -> Array:
        """A task has one result, so the log-sum-exp rides as a last column."""
        output, lse = (
            on_numpy.attention(q, k, v, part, scale) if q.size else portable.nothing_seen(q, k, v)
        )
        return np.concat([output.astype(lse.dtype, copy=False), lse[..., None]], axis=-1)

    given, group = q.chunks[:3], q.shape[1] // k.shape[1]
    heads = k.chunks[1] if any(n % group for n in given[1]) else [n // group for n in given[1]]
    q = q.rechunk((given[0], tuple(n * group for n in heads), given[2], -1))
    k, v = (x.rechunk((given[0], tuple(heads), -1, -1)) for x in (k, v))
    chunks, dtype = (*q.chunks[:3], (v.shape[3] + 1,)), wide_dtype(np, q.dtype)
    both = _each_chunk(work, grid, q, k, v, chunks=chunks, dtype=dtype).rechunk((*given, -1))
    return both[..., :-1].astype(q.dtype), both[..., -1]


merge = portable.merge
