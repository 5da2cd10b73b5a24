"""JAX: each operation is one jitted program, static in the formula and traced in its leaves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from attnmask._arrays import Array, Target, is_tracer, library_of
from attnmask._backends import blocks, portable
from attnmask._backends.on_jax import fused, host, paths, sharding, traced
from attnmask._backends.on_jax.functions import traced_functions, without_functions
from attnmask._backends.on_jax.sharding import ONE_CPU, TRACED, Machine
from attnmask._formula.formula import Formula, Leaves
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors

_LARGE = 1 << 30  # cells of a mask from which its allocation is waited for


def _leaves(grid: Grid) -> Leaves:
    """The leaves as arguments of a jitted function."""
    if grid.diagonals is None:
        for index, value in enumerate(grid.values):
            if library_of(value) not in ("", "numpy", "jax"):
                Vectors(grid, TRACED).leaf(index)  # raises, naming both
    return tuple(grid.values)


def _program(function: Any, grid: Grid) -> Any:
    """A user's function may read other values at the next call, so it stays out of jit's cache."""
    return function.__wrapped__ if grid.diagonals is None and grid.code.functions else function


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _build(formula: Formula, size: tuple[int, int], place: Any, bias: Any, leaves: Leaves) -> Array:
    """The cells, or a `bias` with that dtype and fill. See `_on_scores` on the fill."""

    def run(leaves: Leaves) -> Array:
        grid = Grid(formula, leaves, *size)
        visible = jnp.broadcast_to(traced.cells(grid, len(grid.shape)), grid.shape)
        if bias is None:
            return visible
        return blocks.keep(jnp, visible, jnp.zeros((), bias[0]), float.fromhex(bias[1]))

    return sharding.place_mask(run, leaves, place)


def _make(grid: Grid, target: Target, dtype: Any, fill: float | None) -> Array:
    size, place = (grid.q_len, grid.kv_len), target.device
    if isinstance(place, jax.Device):
        place = jax.sharding.SingleDeviceSharding(place)
    result = host.build(grid, place, dtype, fill)
    if result is not None:
        return result
    bias = None if fill is None else (dtype, fill.hex())
    result = _program(_build, grid)(grid.formula, size, place, bias, _leaves(grid))
    if grid.static and result.size >= _LARGE and not is_tracer(result):
        result.block_until_ready()  # or running out of memory would show only at its first use
    return result


def build(grid: Grid, target: Target) -> Array:
    return _make(grid, target, jnp.dtype(bool), None)


def bias(grid: Grid, target: Target, dtype: Any, fill: float) -> Array:
    return _make(grid, target, dtype, fill)


def check_out(scores: Array, out: Array) -> None:
    raise TypeError("JAX arrays are immutable, so out= cannot work; use the returned array")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_scores(
    formula: Formula, fill: str | None, on_one_cpu: bool, leaves: Leaves, scores: Array
) -> Array:
    """Apply, or without a `fill` softmax. The fill is hexadecimal, since -0.0 == 0.0 as a key."""

    def run(leaves: Leaves, scores: Array) -> Array:
        grid = Grid(formula, leaves, *scores.shape[-2:])
        visible = traced.cells(grid, scores.ndim, scores, on_one_cpu)
        if fill is not None:
            return blocks.keep(jnp, visible, scores, float.fromhex(fill))
        if on_one_cpu:
            return fused.softmax(scores, visible)
        return blocks.softmax(jnp, scores, visible)

    return sharding.propagated(run, jax.typeof(scores).sharding, leaves, scores)


def _transform(scores: Array, grid: Grid, fill: str | None) -> Array:
    on_one_cpu = type(scores.size) is int and sharding.machine_of(scores) == ONE_CPU
    return _program(_on_scores, grid)(grid.formula, fill, on_one_cpu, _leaves(grid), scores)


def apply(scores: Array, grid: Grid, fill: float, out: None) -> Array:
    result = host.apply(scores, grid, fill)
    return _transform(scores, grid, fill.hex()) if result is None else result


def softmax(scores: Array, grid: Grid, out: None) -> Array:
    return _transform(scores, grid, None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attention(
    formula: Formula,
    scale: float,
    machine: Machine,
    leaves: Leaves,
    functions: dict[int, Callable[..., Array]],
    *qkv: Array,
) -> Any:
    def run(leaves: Leaves, functions: Any, q: Array, k: Array, v: Array) -> Any:
        grid = Grid(formula, leaves, q.shape[2], k.shape[2])
        return paths.attention(q, k, v, grid, functions, scale, machine)

    return sharding.propagated(run, sharding.of_attention(qkv[0]), leaves, functions, *qkv)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    formula, functions = grid.formula, {}
    if grid.diagonals is None and grid.code.functions and paths.has_tiles(q, grid):
        formula, functions = without_functions(formula), traced_functions(grid)
    machine = sharding.machine_of(q, k, v)
    return _attention(formula, scale, machine, _leaves(grid), functions, q, k, v)  # type: ignore[no-any-return]


merge = jax.jit(portable.merge)
