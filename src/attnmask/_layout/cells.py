"""The formula in two-valued logic: which cells are visible."""

import operator
from collections.abc import Callable
from typing import Any

from attnmask._arrays import Array, kind_of, library_of
from attnmask._formula.code import run
from attnmask._layout.vectors import Vectors

COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "==": operator.eq,
}
EVERY = slice(None)


def evaluate(
    instructions: tuple[Any, ...],
    pick: Callable[[int], Array],
    look_up: Callable[[int, Array, Array], Array],
) -> Array:
    """Whether the chosen cells are visible: a bool array, or a plain bool if nothing is tested.

    `pick(side)` gives a side's values at those cells, and `look_up(leaf, q, k)` a dense array's.
    """

    def term(kind: str, what: Any, left: int, right: int) -> Array:
        a, b = pick(left), pick(right)
        if kind == "cmp":
            return COMPARE[what](a, b)
        return look_up(what, a, b) if kind == "dense" else what(a, b)

    return run(instructions, term, True, operator.and_, operator.or_, _negate)


def _negate(x: Array) -> Array:
    return (not x) if isinstance(x, bool) else ~x


def cells_at(
    vectors: Vectors,
    cut: Callable[[Array, str], Array],
    instructions: Any = None,
    batch: slice = EVERY,
) -> Array:
    """A rectangle of cells, broadcastable to `(batch, rows, columns)`.

    `cut(vector, axis)` takes the rectangle's part of a `(batch or 1, tokens)` vector.
    """
    xp, target = vectors.xp, vectors.target

    def of_batch(x: Array) -> Array:
        return x if batch is EVERY or x.shape[0] == 1 else x[batch, ...]

    def pick(index: int) -> Array:
        axis, vector = vectors.sides[index][0], of_batch(vectors.side(index))
        part = cut(vector, axis) if axis else vector
        return part[:, :, None] if axis == "q" else part[:, None, :]

    def look_up(leaf: int, q: Array, k: Array) -> Array:
        table = vectors.leaf(leaf)
        table = of_batch(table) if table.ndim == 3 else table[None, :, :]
        if q.shape[0] == 1 and k.shape[0] == 1:
            return xp.take(xp.take(table, q[0, :, 0], axis=1), k[0, 0, :], axis=2)
        return table[xp.arange(table.shape[0], device=target.device)[:, None, None], q, k]

    visible = evaluate(with_checked_functions(vectors, instructions), pick, look_up)
    if isinstance(visible, bool):
        return xp.full((1, 1, 1), visible, dtype=xp.bool, device=target.device)
    return visible


def with_checked_functions(vectors: Vectors, instructions: Any = None) -> Any:
    """The instructions, by default the grid's, with each of a user's functions `checked`."""
    code = instructions or vectors.grid.instructions
    if not vectors.grid.code.functions:
        return code
    return [(*i[:1], checked(i[1], vectors), *i[2:]) if i[0] == "fn" else i for i in code]


def checked(function: Callable[..., Any], vectors: Vectors) -> Callable[[Array, Array], Array]:
    """A user's function, given positions that it may multiply, and held to a bool result."""
    xp = vectors.xp

    def call(q: Array, k: Array) -> Array:
        if vectors.target.library == "numpy":
            q, k = q.astype(xp.int64), k.astype(xp.int64)
        result = function(q, k)
        if library_of(result) != vectors.target.library:
            result = xp.asarray(result, device=vectors.target.device)
        if kind_of(xp, result.dtype) != "bool" or result.ndim not in (0, 3):
            raise TypeError(
                "from_function needs fn(q, k) to give one bool per cell, got "
                f"{result.dtype} of shape {tuple(result.shape)}; return a comparison such as q >= k"
            )
        return result if result.ndim else xp.reshape(result, (1, 1, 1))

    return call


def cells(vectors: Vectors, rows: slice = EVERY, columns: slice = EVERY) -> Array:
    """The cells in `rows` and `columns`, broadcastable to `(batch, rows, columns)`."""
    return cells_at(vectors, lambda vector, axis: vector[:, rows if axis == "q" else columns])


def aligned(xp: Any, visible: Array, ndim: int) -> Array:
    """`(batch, rows, columns)` cells, reshaped so that their batch meets axis 0 of `ndim` axes."""
    if ndim == 2:
        return visible[0, :, :]
    return xp.reshape(visible, (visible.shape[0], *[1] * (ndim - 3), *visible.shape[1:]))
