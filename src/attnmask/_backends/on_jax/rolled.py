"""Long formulas as loops over tables. Written out, hundreds of terms take long to compile."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from attnmask._arrays import Array
from attnmask._backends.on_jax.sharding import TRACED, varying_like
from attnmask._formula.terms import BATCHED_NDIM, Side
from attnmask._layout.cells import cells_at
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import VISIBLE, Tiles
from attnmask._layout.vectors import Vectors, extent

_LONG = 48  # instructions
_NUMBERS = ("add", "div", "mod", "max", "min", "const")

Operand: TypeAlias = tuple[str, Array]  # an axis and a vector
Slots: TypeAlias = tuple[tuple[str, int], ...]  # each side's axis, and its place in that table


def is_long(grid: Grid) -> bool:
    return grid.static and len(grid.code.body) > _LONG


class _Terms(Vectors):
    """Vectors that are given, or computed from operands that are traced."""

    def __init__(self, grid: Grid, *given: Operand) -> None:
        super().__init__(grid, TRACED)
        self.sides, self._given = tuple([(axis, ()) for axis, _ in given]), given

    def side(self, index: int) -> Array:
        return self._given[index][1]

    def follow(self, form: Any, operands: list[Array]) -> Array:
        axis, steps = form
        self.grid = copy.copy(self.grid)
        self.grid.values = [*self.grid.values[:2], *operands]
        x = self.positions(axis) if axis else None
        for index, (op, operand) in enumerate(steps, 2):
            if op in _NUMBERS:
                operand = self._integers(index, per_row=True)
            elif op in BATCHED_NDIM:
                operand = index
            x = self._step(x, op, operand) if axis else self._shared(op, operand)
        return x


def _split(side: Side, values: Any) -> tuple[Any, list[Any]]:
    """A side's form, which many sides share, and the numbers and leaves that fill it in."""
    steps, operands = [], []
    for op, operand in side[1]:
        if op == "extent":
            op, operand = "const", extent(operand, values)
        operands.append(values[operand] if op in BATCHED_NDIM else operand)
        steps.append((op, jnp.shape(operands[-1])))
    return (side[0], tuple(steps)), operands


def _stack(operands: tuple[Any, ...]) -> Array:
    return np.array(operands) if all(type(x) is int for x in operands) else jnp.stack(operands)


def tabulate(grid: Grid) -> tuple[Slots, dict[str, Array]]:
    """All sides, as one `(batch or 1, sides, tokens)` table for each axis."""
    forms: dict[Any, dict[int, list[Any]]] = {}
    for index, side in enumerate(grid.code.sides):
        form, operands = _split(side, grid.values)
        forms.setdefault(form, {})[index] = operands
    slots: dict[int, tuple[str, int]] = {}
    parts: dict[str, list[Array]] = {}
    for form, members in forms.items():
        axis, stacked = form[0], [_stack(x) for x in zip(*members.values(), strict=True)]
        follow = functools.partial(_Terms(grid).follow, form)
        known = parts.setdefault(axis, [])
        first = sum(part.shape[1] for part in known)
        slots.update({index: (axis, first + i) for i, index in enumerate(members)})
        known.append(jax.vmap(follow, out_axes=1, axis_size=len(members))(stacked))
    batch = 1 if grid.batch is None else grid.batch
    return tuple([slots[index] for index in sorted(slots)]), {
        axis: jnp.concat([jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in known], axis=1)
        for axis, known in parts.items()
    }


def run(
    code: Any, slots: Slots, tables: Any, term: Callable[..., Array], shape: Any, reads: Any
) -> Array:
    """`code.run` on a stack of int8 states. `term(kind, what, left, right)` takes two `Operand`s.

    `reads` are the traced arrays that `term` uses besides.
    """
    kinds: dict[Any, int] = {}
    rows, depth = [], 0
    for item in code:
        depth += {"and": -1, "or": -1, "not": 0}.get(item, 1)
        sides = [("", 0)] * 2 if isinstance(item, str) else [slots[i] for i in item[2:]]
        kind = item if isinstance(item, str) else (*item[:2], sides[0][0], sides[1][0])
        rows.append((kinds.setdefault(kind, len(kinds)), depth - 1, sides[0][1], sides[1][1]))

    def branch(kind: Any, stack: Array, top: Array, *places: Array) -> Array:
        state: Array
        if kind in ("and", "or"):
            state = (jnp.minimum if kind == "and" else jnp.maximum)(stack[top], stack[top + 1])
        elif kind in ("not", "true"):
            state = VISIBLE - stack[top] if kind == "not" else VISIBLE
        else:
            pairs = zip(kind[2:], places, strict=True)
            state = term(*kind[:2], *[(axis, tables[axis][:, i]) for axis, i in pairs])
        return varying_like(jnp.broadcast_to(jnp.asarray(state, jnp.int8), shape), stack)

    def step(stack: Array, row: Array) -> tuple[Array, None]:
        branches = [functools.partial(branch, kind) for kind in kinds]
        return stack.at[row[1]].set(lax.switch(row[0], branches, stack, *row[1:])), None

    stack = jnp.zeros((max(row[1] for row in rows) + 1, *shape), jnp.int8)
    return lax.scan(step, varying_like(stack, tables, reads), np.array(rows, np.int32))[0][0]


def cells(grid: Grid) -> Array:
    """All cells, `(batch or 1, queries, keys)`."""

    def term(kind: str, what: Any, *pair: Operand) -> Array:
        return VISIBLE * cells_at(_Terms(grid, *pair), lambda x, _: x, ((kind, what, 0, 1),))

    shape = (1 if grid.batch is None else grid.batch, grid.q_len, grid.kv_len)
    return run(grid.instructions, *tabulate(grid), term, shape, grid.values) == VISIBLE


def states(grid: Grid, slots: Slots, tables: Any, height: int, width: int) -> Array:
    """The states of all tiles, as from `Tiles.all`."""

    def term(kind: str, what: Any, *pair: Operand) -> Array:
        return Tiles(_Terms(grid, *pair), height, width, ((kind, what, 0, 1),)).states()

    shape = (grid.batch or 1, -(-grid.q_len // height), -(-grid.kv_len // width))
    return run(grid.instructions, slots, tables, term, shape, grid.values)
