"""A mask's cells inside a program, where XLA fuses them into the operation that uses them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from attnmask._arrays import Array
from attnmask._backends.on_jax import rolled
from attnmask._backends.on_jax.sharding import TRACED, whole_rows
from attnmask._formula.code import run
from attnmask._formula.terms import Step
from attnmask._layout.cells import COMPARE, aligned, cells_at
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors

_STORE_FROM = 1 << 15  # for fewer scores, a branch costs more than it saves


def _stored(tree: Any) -> Any:
    """Integers or bools that must be in memory, since nothing fuses through a branch."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, lambda x: x, functools.partial(jax.tree.map, jnp.invert), tree)


class _FlagVectors(Vectors):
    """Vectors in which bools stay bools. XLA would cast and compare them again for every cell."""

    def _integers(self, index: int, per_row: bool = False) -> Array:
        value = self.leaf(index)
        flags = getattr(value, "dtype", None) == jnp.bool
        return jnp.atleast_2d(value) if flags else super()._integers(index, per_row)


class _StoredVectors(_FlagVectors):
    """Vectors that are worked out once. On a CPU, XLA would do that again for every score."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid, TRACED)
        used = {i for term in grid.instructions if not isinstance(term, str) for i in term[2:]}
        costly = {i: Vectors.side(self, i) for i in used if not self._is_free(*self.sides[i])}
        self._costly = costly and _stored(costly)

    def _is_free(self, axis: str, steps: tuple[Step, ...]) -> bool:
        names = [name for name, _ in steps]
        if names == ["take"]:
            return bool(self.grid.in_order(axis))
        return {"add", "const"}.issuperset(names)

    def side(self, index: int) -> Array:
        return self._costly[index] if index in self._costly else super().side(index)


def cells(grid: Grid, ndim: int, scores: Array = None, on_one_cpu: bool = False) -> Array:
    """The cells with `ndim` axes, of which any may be 1. `scores` are what they will mask."""
    if rolled.is_long(grid):
        return aligned(jnp, rolled.cells(grid), ndim)
    store = on_one_cpu and not grid.code.functions and scores.size >= _STORE_FROM
    vectors = _StoredVectors(grid) if store else _FlagVectors(grid, TRACED)

    def side(index: int) -> Array:
        """With all its axes already: reshaping the cells would cost XLA its vector instructions."""
        axis, vector = vectors.sides[index][0], vectors.side(index)
        vector = whole_rows(vector, scores) if axis else vector
        return aligned(jnp, jnp.expand_dims(vector, 2 if axis == "q" else 1), ndim)

    def term(kind: str, what: Any, left: int, right: int) -> Array:
        if kind == "cmp":
            values = side(left)
            asks_if_set = what == "==" and vectors.sides[right] == ("", (("const", 1),))
            if asks_if_set and values.dtype == jnp.bool:
                return values
            return COMPARE[what](values, side(right))
        if kind == "dense" and grid.in_order("q") and grid.in_order("k"):
            part = vectors.leaf(what)[..., grid.start("q") :, :][..., : grid.q_len, : grid.kv_len]
            return aligned(jnp, part if part.ndim == 3 else part[None], ndim)
        visible = cells_at(
            vectors, lambda x, _: whole_rows(x, scores), ((kind, what, left, right),)
        )
        return aligned(jnp, _stored(visible) if store else visible, ndim)

    every = jnp.ones((1,) * ndim, bool)
    return run(grid.instructions, term, every, operator.and_, operator.or_, operator.invert)
