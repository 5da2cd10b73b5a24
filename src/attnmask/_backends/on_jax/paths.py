"""Which way attention goes: over all cells at once, or in a loop over the live tiles."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from attnmask._arrays import Array, wide_dtype
from attnmask._backends import blocks, portable
from attnmask._backends.on_jax import fused, schedule, tiled
from attnmask._backends.on_jax.schedule import Data, Shape
from attnmask._backends.on_jax.sharding import ONE_CPU, Machine, greatest, varying_like
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import HIDDEN

_WHOLE_BYTES = 16 << 20  # temporaries beyond this are new pages in every call
_WHOLE_SHARE = 0.4  # of live tiles, from which skipping the others does not pay for the loop


def _precision(q: Array) -> str | None:
    """Accelerators round float32 factors to fewer bits, unless asked. A user's setting stands."""
    chosen: str | None = jax.default_matmul_precision.value
    return chosen or ("highest" if q.dtype.itemsize >= 4 else None)


def has_tiles(q: Array, grid: Grid) -> bool:
    """Whether there can be tiles: not if a size is symbolic, as in `jax.export`."""
    return grid.static and all(type(n) is int for n in q.shape)


def _fits_whole(machine: Machine, q: Array, k: Array, v: Array) -> bool:
    """Whether one CPU may hold all the scores: if they are small, or no larger than the inputs."""
    wide = jnp.dtype(wide_dtype(jnp, q.dtype))
    held = math.prod(q.shape[:3]) * k.shape[2] + (0 if v.dtype == wide else v.size)
    inputs = (q.size + k.size + v.size) * q.dtype.itemsize
    return machine == ONE_CPU and bool(held * wide.itemsize <= max(_WHOLE_BYTES, inputs))


def attention(
    q: Array, k: Array, v: Array, grid: Grid, functions: Any, scale: float, machine: Machine
) -> Any:
    precision = _precision(q)
    if not has_tiles(q, grid):
        with jax.default_matmul_precision(precision):
            return portable.dense_attention(q, k, v, grid, scale)
    shape, data = schedule.prepare(grid, len(q), q.shape[1], machine)
    tiles = max(shape.q.tiles, shape.kv.tiles)
    if tiles <= 2 and _fits_whole(machine, q, k, v):  # too few for skipping to pay
        visible = schedule.all_cells(shape, data, functions)
        output, lse = fused.attention(visible, q, k, v, scale=scale, precision=precision)
    elif tiles == 1 and machine != ONE_CPU:
        visible = schedule.all_cells(shape, data, functions)
        with jax.default_matmul_precision(precision):
            output, lse = blocks.attend(jnp, q, k, v, visible, scale)
    else:
        output, lse = _in_tiles(shape, scale, precision, data, functions, q, k, v)
    return output.astype(q.dtype), lse


def _in_tiles(
    shape: Shape, scale: float, precision: Any, data: Data, functions: Any, *qkv: Array
) -> Any:
    def run(data: Data, *qkv: Array) -> Any:
        qkv = varying_like(qkv, qkv, data, functions)
        return _attend(shape, scale, precision, data, functions, *qkv)

    if not shape.machine.spread:
        return run(data, *qkv)
    # A loop that picked batch rows would gather them from all devices, so each row gets its own.
    batch = len(qkv[0])
    axes = jax.tree.map(lambda x: 0 if len(x) == batch else None, data)
    data = jax.tree.map(lambda x: x[:, None] if len(x) == batch else x, data)
    output, lse = jax.vmap(run, (axes, 0, 0, 0))(data, *[x[:, None] for x in qkv])
    return output[:, 0], lse[:, 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attend(
    shape: Shape, scale: float, precision: Any, data: Data, functions: Any, *qkv: Array
) -> Any:
    """The loop, unless the scores fit, many tiles are live, and no hidden value is in the way."""
    loop = functools.partial(tiled.forward, shape, scale, precision, data, functions, *qkv)
    if shape.reach < _WHOLE_SHARE * shape.kv.length or not _fits_whole(shape.machine, *qkv):
        return loop()

    def whole() -> Any:
        visible = schedule.all_cells(shape, data, functions)
        output, lse = fused.unguarded(visible, *qkv, scale=scale, precision=precision)
        return output.astype(qkv[0].dtype), lse, fused.is_spoiled(output[:, :, 0])

    def skipped() -> Any:
        output, lse, _ = jax.eval_shape(whole)
        blanks = [jnp.zeros(x.shape, x.dtype) for x in (output, lse)]
        return varying_like((*blanks, jnp.array(True)), qkv)

    crowded = greatest(jnp.mean(data.states != HIDDEN) > _WHOLE_SHARE)
    output, lse, failed = jax.lax.cond(crowded, whole, skipped)
    return jax.lax.cond(failed, loop, lambda: (output, lse))


def _forward(shape: Shape, scale: float, precision: Any, *args: Any) -> Any:
    results = _attend(shape, scale, precision, *args)
    return results, (args, results)


_attend.defvjp(_forward, tiled.backward)
