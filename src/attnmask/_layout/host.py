"""A mask's cells as NumPy arrays, for the CPU engines.

This is `cells` with NumPy's shortcuts: a band is a view of one line, data in order is a slice of
its leaf, vectors are compared in the fewest bytes, and a term that holds everywhere is left out.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import Array, Target, extremes, to_host
from attnmask._formula.code import Code, Instructions, conjuncts, joined, run
from attnmask._formula.formula import Band, band_of, intersect
from attnmask._formula.leaves import LIMIT
from attnmask._layout.cells import COMPARE, EVERY, cells_at
from attnmask._layout.diagonals import diagonal_line, diagonal_stencil, from_line
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors

_SHORT = 64  # columns, up to which NumPy repeats a vector sooner than it broadcasts one
_MANY = 1 << 15  # cells, from which it pays to prepare the operands
_ALL = np.ones((1, 1, 1), bool)


class _Source(NamedTuple):
    """Where a side's values come from: a "const", a "leaf" or a "side" of `Vectors`, and which."""

    axis: str
    kind: str
    which: int


@functools.lru_cache(maxsize=128)
def _prepared(code: Code, guarded: bool, queries: bool, keys: bool) -> tuple[Band, Instructions]:
    """The band that bounds the whole mask, and the rest, with `_Source`s, "band"s and "table"s.

    `queries` and `keys` say whether each are in order.
    """

    def source(index: int) -> _Source:
        axis, steps = code.sides[index]
        if not axis and steps[0][0] == "const":
            return _Source(axis, "const", steps[0][1])
        if len(steps) == 1 and steps[0][0] == "take" and (queries if axis == "q" else keys):
            return _Source(axis, "leaf", steps[0][1])
        return _Source(axis, "side", index)

    def rewritten(term: Any) -> Any:
        if isinstance(term, str) or term[0] == "fn":
            return term
        kind, what, left, right = term
        if kind == "dense":
            return ("table", what, None, None) if queries and keys else term
        band = band_of((kind, what, code.sides[left], code.sides[right]))
        if band is not None and queries and keys:
            return ("band", band, None, None)
        return (kind, what, source(left), source(right))

    outer, rest = (-LIMIT, LIMIT), []
    for part in conjuncts(tuple(map(rewritten, code.guarded if guarded else code.body))):
        both = intersect(outer, part[0][1]) if len(part) == 1 and part[0][0] == "band" else None
        if both is None:
            rest.append(part)
        outer = both or outer
    return outer, joined(rest) or ("true",)


class HostCells:
    """Rectangles of one grid. `target` is where a user's function gets its arguments."""

    def __init__(self, grid: Grid, target: Target) -> None:
        self._grid, self._target = grid, None if grid.on_host else target
        self._vectors: Vectors | None = None
        self._narrowed: dict[Any, list[Array]] = {}

    def hidden(self, batch: slice, rows: slice, columns: slice) -> Array:
        """A new array, True at hidden cells, that broadcasts to the three slices."""
        shown, outside = self._cells(batch, rows, columns, inside=False)
        return ~shown if outside is None else np.less_equal(shown, outside)  # ~shown | outside

    def write(self, out: np.ndarray, batch: slice, rows: slice, columns: slice) -> None:
        """Set `out` to True at visible cells, and to False at the others."""
        shown, inside = self._cells(batch, rows, columns, inside=True)
        if inside is None:
            out[...] = shown
        elif out.size < _MANY:
            np.bitwise_and(shown, inside, out)
        else:
            _both(shown, inside, out.view(np.uint8))

    def tested(self, batch: slice, rows: slice, columns: Any, instructions: Any = None) -> Array:
        """The visible cells, with no shortcut. `columns` may also be an array of indices."""
        vectors = self._made()
        if type(columns) is not slice:
            columns = vectors.xp.asarray(columns)
        visible = cells_at(
            vectors, lambda x, axis: x[:, rows if axis == "q" else columns], instructions, batch
        )
        return visible if type(visible) is np.ndarray else to_host(visible)

    def _made(self) -> Vectors:
        if self._vectors is None:
            self._vectors = Vectors(self._grid, self._target)
        return self._vectors

    def _cells(
        self, batch: slice, rows: slice, columns: slice, inside: bool
    ) -> tuple[Array, Array]:
        """The cells that all but the outer band show, and that band's `_side_of`."""
        grid = self._grid
        if self._target is not None:
            return self.tested(batch, rows, columns), None
        height, width = rows.stop - rows.start, columns.stop - columns.start
        count = (grid.batch or 1) if batch is EVERY else batch.stop - batch.start
        many = count * height * width >= _MANY
        shift = rows.start + (grid.offset or 0) - columns.start

        def term(kind: str, what: Any, left: Any, right: Any) -> Array:
            if kind == "cmp":
                return self._compare(what, left, right, (batch, rows, columns), many)
            if kind == "band":
                cells = _side_of(what, height, width, shift, inside=True)
                return _ALL if cells is None else cells[None]
            if kind == "table":
                return table_of(grid, what, batch, rows, columns)
            return self.tested(batch, rows, columns, ((kind, what, left, right),))

        band, rest = _prepared(
            grid.code, not grid.unguarded, grid.in_order("q"), grid.in_order("k")
        )
        logic = (_both, _either) if many else (np.bitwise_and, np.bitwise_or)
        shown = run(rest, term, _ALL, logic[0], logic[1], np.invert)
        cells = _side_of(band, height, width, shift, inside)
        if cells is not None and many and (width <= _SHORT or shown.shape[2] == 1):
            shown = _repeated(shown, height, width)
        return shown, cells

    def _compare(
        self, op: str, left: _Source, right: _Source, area: tuple[slice, slice, slice], many: bool
    ) -> Array:
        _, rows, columns = area
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if many and height >= 8 and left.axis + right.axis in ("qk", "kq"):
            a, b = self._narrow(left, right)
            a, b = _cut(a, left.axis, *area), _cut(b, right.axis, *area)
            if width <= _SHORT:
                a, b = _repeated(a, height, width), _repeated(b, height, width)
            return COMPARE[op](a, b)
        a = _cut(self._side(left), left.axis, *area)
        if right.kind != "const":
            result = COMPARE[op](a, _cut(self._side(right), right.axis, *area))
        else:  # flags are their own answer
            flags = op == "==" and right.which == 1 and a.dtype == bool
            result = a if flags else COMPARE[op](a, right.which)
        return _ALL if many and result.all() else result

    def _side(self, source: _Source) -> Array:
        if source.kind != "leaf":
            return self._made().side(source.which)
        data = self._grid.values[source.which]
        data = data if data.ndim == 2 else data[None]
        return data[:, self._grid.offset :] if source.axis == "q" else data

    def _narrow(self, *sources: _Source) -> list[Array]:
        """Two sides, counted from their least value, in the fewest bytes that hold them."""
        if sources not in self._narrowed:
            sides = [self._side(source) for source in sources]
            least, *_, most = sorted([int(end) for side in sides for end in extremes(side)])
            dtype = np.min_scalar_type(most - least)
            self._narrowed[sources] = [
                np.subtract(x, least, dtype=np.int64).astype(dtype) for x in sides
            ]
        return self._narrowed[sources]


def table_of(grid: Grid, leaf: int, batch: slice, rows: slice, columns: slice) -> Array:
    """A view of a dense array's cells, for a grid whose tokens are in order."""
    table = grid.values[leaf]
    table = table[None] if table.ndim == 2 else table[batch if len(table) > 1 else EVERY]
    return table[:, grid.offset :][:, rows, columns]


def _both(a: Array, b: Array, out: Array = None) -> Array:
    """NumPy vectorises a column against a row for bytes, but not for bools."""
    return np.bitwise_and(a.view(np.uint8), b.view(np.uint8), out).view(bool)


def _either(a: Array, b: Array) -> Array:
    return _ALL if a is _ALL or b is _ALL else (a.view(np.uint8) | b.view(np.uint8)).view(bool)


def _cut(x: Array, axis: str, batch: slice, rows: slice, columns: slice) -> Array:
    if len(x) == 1:
        batch = EVERY
    return x[batch, rows, None] if axis == "q" else x[batch, None, columns if axis else EVERY]


def _repeated(x: np.ndarray, height: int, width: int) -> np.ndarray:
    if x.shape[2] < width:
        x = x.repeat(width, 2)
    return x.repeat(height, 1) if x.shape[1] < height else x


def _side_of(band: Band, rows: int, columns: int, shift: int, inside: bool) -> np.ndarray | None:
    """The cells of a rectangle that lie inside a band, or outside it. None if all lie inside."""
    low = -rows if band[0] == -LIMIT else band[0] + shift
    high = columns if band[1] == LIMIT else band[1] + shift
    if low <= 1 - rows and high >= columns - 1:
        return None
    if columns <= 2 * _SHORT and rows <= 2 * _SHORT:  # contiguous, so NumPy sees one long row
        outside = diagonal_stencil(rows, columns, low, high)
        return ~outside if inside else outside
    line = diagonal_line(rows, columns, low, high)
    return from_line(line if inside else ~line, rows, columns)
