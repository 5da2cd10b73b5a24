"""JAX: each operation is one jitted program, static in the formula and traced in its leaves."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from attnmask._arrays import Array, Target, is_tracer, library_of
from attnmask._backends import blocks, portable
from attnmask._backends.on_jax import host, rolled, sharding, tiled
from attnmask._backends.on_jax.functions import traced_functions, without_functions
from attnmask._backends.on_jax.sharding import TRACED, Machine
from attnmask._formula.formula import Formula, Leaves
from attnmask._layout.cells import aligned, cells_at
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


def _cells(grid: Grid, scores: Array = None) -> Array:
    if rolled.is_long(grid):
        return rolled.cells(grid)
    return cells_at(Vectors(grid, TRACED), lambda x, _: sharding.whole_rows(x, scores))


def _program(function: Any, grid: Grid) -> Any:
    """A user's function may read other values at the next call, so it stays out of jit's cache."""
    return function.__wrapped__ if grid.diagonals is None and grid.code.functions else function


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _build(formula: Formula, size: tuple[int, int], place: Any, leaves: Leaves) -> Array:
    def run(leaves: Leaves) -> Array:
        grid = Grid(formula, leaves, *size)
        shape = size if grid.batch is None else (grid.batch, 1, *size)
        return jnp.broadcast_to(aligned(jnp, _cells(grid), len(shape)), shape)

    return sharding.place_mask(run, leaves, place)


def build(grid: Grid, target: Target) -> Array:
    size, place = (grid.q_len, grid.kv_len), target.device
    if isinstance(place, jax.Device):
        place = jax.sharding.SingleDeviceSharding(place)
    result = host.build(grid, place)
    if result is not None:
        return result
    result = _program(_build, grid)(grid.formula, size, place, _leaves(grid))
    if grid.static and result.size >= _LARGE and not is_tracer(result):
        result.block_until_ready()  # or running out of memory would show only at its first use
    return result


def check_out(scores: Array, out: Array) -> None:
    raise TypeError("JAX arrays are immutable, so out= cannot work; use the returned array")


def _visible(scores: Array, grid: Grid, on_one_cpu: bool) -> Array:
    """The cells, aligned with `scores`. XLA fuses them into the operation that uses them."""
    visible = _cells(grid, scores)
    matrices = math.prod(scores.shape[:-2])
    if on_one_cpu and type(matrices) is int and matrices >= 4 * len(visible):
        # There it would work the formula out again for each head. Nothing fuses into a branch.
        always = jax.lax.optimization_barrier(True)
        visible = jax.lax.cond(always, lambda x: x, jnp.logical_not, visible)
    return aligned(jnp, visible, scores.ndim)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_scores(
    formula: Formula, fill: str | None, on_one_cpu: bool, leaves: Leaves, scores: Array
) -> Array:
    """Apply, or without a `fill` softmax. The fill is hexadecimal, since -0.0 == 0.0 as a key."""

    def run(leaves: Leaves, scores: Array) -> Array:
        visible = _visible(scores, Grid(formula, leaves, *scores.shape[-2:]), on_one_cpu)
        if fill is None:
            return blocks.softmax(jnp, scores, visible)
        return blocks.keep(jnp, visible, scores, float.fromhex(fill))

    return sharding.propagated(run, jax.typeof(scores).sharding, leaves, scores)


def _transform(scores: Array, grid: Grid, fill: str | None) -> Array:
    costly = grid.formula.band is None and not grid.code.functions
    on_one_cpu = costly and sharding.machine_of(scores) == Machine(cpu=True, spread=False)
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
        return tiled.attention(q, k, v, grid, functions, scale, machine)

    return sharding.propagated(run, sharding.of_attention(qkv[0]), leaves, functions, *qkv)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    formula, functions = grid.formula, {}
    if grid.diagonals is None and grid.code.functions and tiled.serves(q, grid):
        formula, functions = without_functions(formula), traced_functions(grid)
    machine = sharding.machine_of(q, k, v)
    return _attention(formula, scale, machine, _leaves(grid), functions, q, k, v)  # type: ignore[no-any-return]


merge = jax.jit(portable.merge)
bias = functools.partial(portable.bias, apply=apply)
