"""Stencils: the hidden cells of a plan's mixed ranges, as NumPy arrays for the CPU engines."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from attnmask._arrays import Target, to_host
from attnmask._layout.cache import CACHE
from attnmask._layout.cells import EVERY, cells_at
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, Plan
from attnmask._layout.vectors import Vectors

# Rows, columns, low, high: a rectangle in which row i sees the columns `i + low .. i + high`.
Diagonals: TypeAlias = tuple[int, int, int, int]


def clipped(rows: int, columns: int, low: int, high: int) -> Diagonals:
    """The same rectangle with its bounds near it, so that equal ones compare equal."""
    return (rows, columns, low if low > -rows else -rows, high if high < columns else columns)


def diagonal_line(rows: int, columns: int, low: int, high: int) -> np.ndarray:
    """Whether each diagonal is visible, from the bottom left corner to the top right one."""
    line = np.zeros(rows + columns - 1, dtype=bool)
    line[max(low + rows - 1, 0) : max(high + rows, 0)] = True
    return line


def from_line(line: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The matrix whose diagonals are `line`, as a view of it."""
    return np.ndarray((rows, columns), bool, line, rows - 1, (-1, 1))


def diagonal_stencil(rows: int, columns: int, low: int, high: int) -> np.ndarray:
    """The hidden cells of a rectangle of `Diagonals`. Do not write to it."""
    key = clipped(rows, columns, low, high)
    hidden: np.ndarray | None = CACHE.get(key)
    if hidden is None:
        hidden = from_line(~diagonal_line(*key), rows, columns).copy()
        CACHE.keep(key, hidden, hidden.nbytes)
    return hidden


def _visible(vectors: Vectors, row: int | None, rows: slice, columns: Any) -> np.ndarray:
    visible = cells_at(vectors, lambda x, axis: x[:, rows if axis == "q" else columns], row=row)
    return visible if type(visible) is np.ndarray else to_host(visible)


def _vectors(grid: Grid, target: Target) -> Vectors:
    return Vectors(grid) if grid.on_host else Vectors(grid, target)


def whole_stencil(grid: Grid, target: Target) -> np.ndarray:
    """Every hidden cell, broadcastable to `(batch, q, kv)`: for work too small to plan."""
    if grid.diagonals is not None:
        return diagonal_stencil(grid.q_len, grid.kv_len, *grid.diagonals)[None]
    key = grid.key
    hidden: np.ndarray | None = CACHE.get(key)
    if hidden is None:
        hidden = ~_visible(_vectors(grid, target), None, EVERY, EVERY)
        CACHE.keep(key, hidden, hidden.nbytes + grid.key_bytes)
    return hidden


def scattered(band: Band) -> bool:
    """Whether a band has so many ranges that one `packed` stencil is cheaper than one for each."""
    return len(band.mixed) > 4


class Stencils:
    """Makes the stencils of one call. `target` is where a user's function gets its arguments."""

    def __init__(self, grid: Grid, target: Target) -> None:
        self._grid, self._target = grid, target
        self._vectors: Vectors | None = None
        self.repeat = grid.diagonals is not None  # whether most bands have the same stencils

    def key(self, plan: Plan, rows: slice, columns: slice) -> Any:
        """Equal for stencils that are equal, in any call; None where that cannot be known."""
        if self._grid.diagonals is None:
            return plan.token and (plan.token, rows.start, columns.start)
        (low, high), shift = self._grid.diagonals, rows.start - columns.start
        height, width = rows.stop - rows.start, columns.stop - columns.start
        return clipped(height, width, low + shift, high + shift)

    def hidden(self, plan: Plan, rows: slice, columns: slice) -> np.ndarray:
        """True at hidden cells; broadcastable to `(batch, rows, columns)`. Do not write to it."""
        key = self.key(plan, rows, columns)
        if self._grid.diagonals is not None:
            return diagonal_stencil(*key)[None]
        hidden: np.ndarray | None = CACHE.get(key)
        if hidden is None:
            self._vectors = self._vectors or _vectors(self._grid, self._target)
            hidden = ~_visible(self._vectors, plan.row, rows, columns)
            CACHE.keep(key, hidden, hidden.nbytes)
        return hidden

    def packed(self, plan: Plan, band: Band) -> np.ndarray:
        """The hidden cells among all of a band's live keys, put side by side."""
        self._vectors = self._vectors or _vectors(self._grid, self._target)
        columns = np.concatenate([np.arange(span.start, span.stop) for span in band.live])
        return ~_visible(self._vectors, plan.row, band.rows, self._vectors.xp.asarray(columns))

    def converted(
        self, plan: Plan, rows: slice, columns: slice, convert: Callable[..., Any], *how: Any
    ) -> Any:
        """`convert(hidden, *how)`, cached like the stencil itself."""
        key = self.key(plan, rows, columns)
        key = key and (key, convert, *how)
        result = CACHE.get(key)
        if result is None:
            result = convert(self.hidden(plan, rows, columns), *how)
            CACHE.keep(key, result, result.nbytes)
        return result
