"""Causal masks and windows in NumPy. Each is constant along diagonals, so one line holds it all."""

from typing import TypeAlias

import numpy as np

from attnmask._layout.cache import CACHE

# Rows, columns, low, high: a rectangle in which row i sees the columns `i + low .. i + high`.
Diagonals: TypeAlias = tuple[int, int, int, int]


def clipped(rows: int, columns: int, low: int, high: int) -> Diagonals:
    """The same rectangle with its bounds near it, so that equal ones compare equal."""
    return (rows, columns, low if low > -rows else -rows, high if high < columns else columns)


def diagonal_line(rows: int, columns: int, low: int, high: int) -> np.ndarray:
    """Whether each diagonal is visible, from the bottom left corner to the top right one."""
    line = np.zeros(rows + columns - 1, bool)
    start, stop = low + rows - 1, high + rows
    if stop > 0:
        line[start if start > 0 else 0 : stop] = True
    return line


def from_line(line: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The matrix whose diagonals are `line`, as a view of it."""
    step = line.itemsize
    return np.ndarray((rows, columns), line.dtype, line, (rows - 1) * step, (-step, step))


def diagonal_stencil(rows: int, columns: int, low: int, high: int) -> np.ndarray:
    """The hidden cells of a rectangle of `Diagonals`. Do not write to it."""
    key = clipped(rows, columns, low, high)
    hidden: np.ndarray | None = CACHE.get(key)
    if hidden is None:
        hidden = from_line(~diagonal_line(*key), rows, columns).copy()
        CACHE.keep(key, hidden, hidden.nbytes)
    return hidden
