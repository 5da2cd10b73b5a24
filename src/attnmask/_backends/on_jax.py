"""JAX: the portable expressions, each compiled as one program."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from attnmask._arrays import Array, Target
from attnmask._backends import portable
from attnmask._formula.formula import Formula, Leaves
from attnmask._layout.grid import Grid


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fused(
    function: Callable[..., Any], formula: Formula, extra: tuple[Any, ...], leaves: Leaves, x: Array
) -> Array:
    return function(x, Grid(formula, leaves, *x.shape[-2:]), *extra, None)


def build(grid: Grid, target: Target) -> Array:
    return portable.build(grid, target)


def check_out(scores: Array, out: Array) -> None:
    raise TypeError("JAX arrays are immutable, so out= cannot work; use the returned array")


def apply(scores: Array, grid: Grid, fill: float, out: None) -> Array:
    return _fused(portable.apply, grid.formula, (fill,), grid.leaves, scores)


def softmax(scores: Array, grid: Grid, out: None) -> Array:
    return _fused(portable.softmax, grid.formula, (), grid.leaves, scores)


attention = portable.attention
