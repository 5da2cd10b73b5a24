"""Stencils: the hidden cells of a plan's mixed ranges, as NumPy arrays for the CPU engines."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from attnmask._arrays import Target
from attnmask._layout.cache import BUDGET, CACHE
from attnmask._layout.cells import EVERY
from attnmask._layout.diagonals import clipped, diagonal_stencil
from attnmask._layout.grid import Grid
from attnmask._layout.host import HostCells
from attnmask._layout.plan import Band, Plan


def whole_stencil(grid: Grid, target: Target, ndim: int) -> np.ndarray:
    """Every hidden cell, with any batch on the first of `ndim` axes. Do not write to it."""
    if grid.diagonals is not None:
        return diagonal_stencil(grid.q_len, grid.kv_len, *grid.diagonals)
    key = grid.key
    hidden: np.ndarray | None = CACHE.get(key)
    if hidden is None:
        hidden = HostCells(grid, target).hidden(EVERY, slice(0, grid.q_len), slice(0, grid.kv_len))
        CACHE.keep(key, hidden, hidden.nbytes + grid.key_bytes, BUDGET // 2)
    return hidden[0] if len(hidden) == 1 else hidden[(EVERY,) + (None,) * (ndim - 3)]


def scattered(band: Band) -> bool:
    """Whether a band has so many ranges that one `packed` stencil is cheaper than one for each."""
    return len(band.mixed) > 4


class Stencils:
    """Makes the stencils of one call. `target` is where a user's function gets its arguments."""

    def __init__(self, grid: Grid, target: Target) -> None:
        self._grid, self._target = grid, target
        self.repeat = grid.diagonals is not None  # whether most bands have the same stencils

    @functools.cached_property
    def _cells(self) -> HostCells:
        return HostCells(self._grid, self._target)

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
            hidden = self._cells.hidden(plan.batch, rows, columns)
            CACHE.keep(key, hidden, hidden.nbytes)
        return hidden

    def packed(self, plan: Plan, band: Band) -> np.ndarray:
        """The hidden cells among all of a band's live keys, put side by side."""
        columns = np.concatenate([np.arange(span.start, span.stop) for span in band.live])
        return ~self._cells.tested(plan.batch, band.rows, columns)  # type: ignore[no-any-return]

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
