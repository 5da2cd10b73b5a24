"""A mask's cells as NumPy arrays, for the CPU engines.

Most masks are a band, flags and labels, joined by `&`. Those factors are read straight from the
leaves, at a fraction of the cost of their vectors; `cells_at` tests whatever else there is.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import Array, Target, extremes, to_host
from attnmask._formula.code import Code, Instructions, conjuncts, joined
from attnmask._formula.formula import Band, band_of, intersect
from attnmask._formula.leaves import LIMIT
from attnmask._layout.cells import cells_at
from attnmask._layout.diagonals import diagonal_line, diagonal_stencil, from_line
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors

_SHORT = 64  # columns, up to which NumPy repeats a vector sooner than it broadcasts one
_MANY = 1 << 15  # cells, from which it pays to prepare the operands
_ALL = np.ones((1, 1, 1), bool)


class _Recipe(NamedTuple):
    band: Band | None  # bounds on `k - q`
    flags: tuple[int, ...]  # leaves that must be 1 at the key
    labels: tuple[int, ...]  # leaves that must be the same at the query and the key
    rest: Instructions


@functools.lru_cache(maxsize=128)
def _recipe(code: Code, queries_in_order: bool) -> _Recipe:
    band, flags, labels, rest = (-LIMIT, LIMIT), [], [], []
    for part in conjuncts(code.body):
        if len(part) > 1 or part[0][0] != "cmp":
            rest.append(part)
            continue
        op, (a, b) = part[0][1], [code.sides[side] for side in part[0][2:]]
        looked_up = op == "==" and len(a[1]) == 1 and a[1][0][0] == "take"
        if looked_up and a[0] == "k" and b == ("", (("const", 1),)):
            flags.append(a[1][0][1])
        elif queries_in_order and looked_up and a[0] != b[0] and a[1] == b[1]:
            labels.append(a[1][0][1])
        elif queries_in_order and (both := intersect(band, band_of(("cmp", op, a, b)))):
            band = both
        else:
            rest.append(part)
    return _Recipe(band if band != (-LIMIT, LIMIT) else None, (*flags,), (*labels,), joined(rest))


class HostCells:
    """Rectangles of one grid. `target` is where a user's function gets its arguments."""

    _vectors: Vectors | None = None

    def __init__(self, grid: Grid, target: Target) -> None:
        self._grid, self._target = grid, None if grid.on_host else target
        self._labels: dict[int, np.ndarray] = {}
        if self._target is None and grid.unguarded:
            self._recipe = _recipe(grid.code, grid.offset is not None)
        else:
            self._recipe = _Recipe(None, (), (), grid.instructions)

    @property
    def cheap(self) -> bool:
        """Whether testing a cell costs about as little as writing it."""
        return not self._recipe.rest

    def hidden(self, batch: slice, rows: slice, columns: slice) -> Array:
        """A new array, True at hidden cells, that broadcasts to the three slices."""
        shown, outside = self._factors(batch, rows, columns)
        return ~shown if outside is None else np.less_equal(shown, outside)

    def write(self, out: np.ndarray, batch: slice, rows: slice, columns: slice) -> None:
        """Set `out` to True at visible cells, and to False at the others."""
        shown, outside = self._factors(batch, rows, columns)
        if outside is None:
            out[...] = shown
        else:
            np.greater(shown, outside, out)

    def tested(self, batch: slice, rows: slice, columns: Any, instructions: Any = None) -> Any:
        """The visible cells, term by term. `columns` may also be an array of indices."""
        if self._vectors is None:
            self._vectors = Vectors(self._grid, self._target)
        if self._target is not None and type(columns) is not slice:
            columns = self._vectors.xp.asarray(columns)
        visible = cells_at(
            self._vectors,
            lambda x, axis: x[:, rows if axis == "q" else columns],
            instructions,
            batch,
        )
        return visible if type(visible) is np.ndarray else to_host(visible)

    def _factors(self, batch: slice, rows: slice, columns: slice) -> tuple[Any, Any]:
        """The cells that all but the band show, and those outside the band, if there are any."""
        (band, flags, labels, rest), grid = self._recipe, self._grid
        top = rows.start + (grid.offset or 0)
        height, width = rows.stop - rows.start, columns.stop - columns.start
        shown = self.tested(batch, rows, columns, rest) if rest else _ALL
        for leaf in labels:
            x = _rows_of(self._narrow(leaf, height), batch)
            q, k = x[:, top : top + height, None], x[:, None, columns]
            if width <= _SHORT and len(x) * height * width >= _MANY:
                q, k = q.repeat(width, 2), k.repeat(height, 1)
            shown = q == k if shown is _ALL else shown & (q == k)
        outside = None
        if band is not None:
            low, high = band[0] + top - columns.start, band[1] + top - columns.start
            if band[0] == -LIMIT:
                low = -height
            if low > 1 - height or high < width - 1:
                outside = _outside(height, width, low, high)
        for leaf in flags:
            k = _rows_of(grid.values[leaf], batch)[:, None, columns]
            k = k if k.dtype == bool else k == 1
            if shown is not _ALL and np.count_nonzero(k) == k.size:
                continue
            if outside is not None and width <= _SHORT and k.size * height >= _MANY:
                k = k.repeat(height, 1)
            shown = k if shown is _ALL else shown & k
        return shown, outside

    def _narrow(self, leaf: int, height: int) -> np.ndarray:
        """Labels in the fewest bytes that keep them apart, if many cells will compare them."""
        labels: np.ndarray = self._grid.values[leaf]
        if height < 8 or labels.size * self._grid.q_len < _MANY:
            return labels
        if leaf not in self._labels:
            least, most = extremes(labels)
            self._labels[leaf] = labels.astype(np.min_scalar_type(most - least))
        return self._labels[leaf]


def _rows_of(data: np.ndarray, batch: slice) -> np.ndarray:
    """Per-token data as `(batch or 1, tokens)`."""
    return data[None] if data.ndim == 1 else data if len(data) == 1 else data[batch]


def _outside(rows: int, columns: int, low: int, high: int) -> np.ndarray:
    if columns <= 2 * _SHORT and rows <= 2 * _SHORT:  # contiguous, so NumPy sees one long row
        return diagonal_stencil(rows, columns, low, high)
    return from_line(~diagonal_line(rows, columns, low, high), rows, columns)
