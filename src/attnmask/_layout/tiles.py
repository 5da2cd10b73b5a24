"""The formula in three-valued logic: which tiles are hidden, mixed or visible.

A tile is judged from the least and greatest value of each vector in it, so no cell is computed.
"""

from typing import Any

import numpy as np

from attnmask._arrays import Array
from attnmask._formula.code import run
from attnmask._layout.cells import COMPARE, EVERY, cells_at
from attnmask._layout.host import table_of
from attnmask._layout.vectors import Vectors, is_host

HIDDEN, MIXED, VISIBLE = 0, 1, 2
_FEW = 1 << 17  # tiles that NumPy judges in one step
_BAND = 128  # rows of tiles that it judges together, if there are more


def _reduce_tiles(xp: Any, reduce: Any, x: Array, size: int) -> Array:
    """Reduce each run of `size` entries along the last axis; the last run may be short."""
    length = x.shape[-1]
    whole = length // size
    if length and not whole:  # CuPy may refuse the min or max of an array with no elements
        return reduce(x, axis=-1, keepdims=True)
    parts = [reduce(xp.reshape(x[..., : whole * size], (*x.shape[:-1], whole, size)), axis=-1)]
    if length % size:
        parts.append(reduce(x[..., whole * size :], axis=-1, keepdims=True))
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1)


def _extremes(xp: Any, x: Array, size: int) -> tuple[Array, Array]:
    """The least and the greatest of each run of `size` entries."""
    if isinstance(x, np.ndarray):  # three times as fast as reducing a short axis
        starts = np.arange(0, x.shape[-1], size)
        return np.minimum.reduceat(x, starts, axis=-1), np.maximum.reduceat(x, starts, axis=-1)
    return _reduce_tiles(xp, xp.min, x, size), _reduce_tiles(xp, xp.max, x, size)


class Tiles:
    """A mask cut into tiles of `height` queries and `width` keys."""

    def __init__(self, vectors: Vectors, height: int, width: int, instructions: Any = None) -> None:
        grid = vectors.grid
        self.vectors, self.xp = vectors, vectors.xp
        self.sizes = {"q": height, "k": width}
        self.shape = (-(-grid.q_len // height), -(-grid.kv_len // width))
        self._instructions = instructions or grid.instructions
        self._ranges: dict[Any, tuple[Array, Array]] = {}
        self._dense: dict[int, Array] = {}
        self._mixed, self._visible = self._constant(MIXED), self._constant(VISIBLE)

    def _constant(self, state: int) -> Array:
        return self.xp.full((1, 1, 1), state, dtype=self.xp.int8, device=self.vectors.target.device)

    def _state(self, some: Array, every: Array) -> Array:
        xp = self.xp
        if self.vectors.target.library == "numpy":
            return some.view(xp.int8) + every.view(xp.int8)
        return xp.astype(some, xp.int8) + xp.astype(every, xp.int8)

    def _ends(self, index: int) -> tuple[Array, Array]:
        """A side's least and greatest value in each tile. Plain positions need no vector."""
        grid, (axis, steps) = self.vectors.grid, self.vectors.sides[index]
        size, length = self.sizes[axis], grid.q_len if axis == "q" else grid.kv_len
        start = grid.start(axis) if self.xp is np else None
        key = index if start is None else (steps, start, length, size)  # queries and keys may share
        if key not in self._ranges:
            if start is None or steps:
                self._ranges[key] = _extremes(self.xp, self.vectors.side(index), size)
            else:
                first = np.arange(start, start + length, size, dtype=np.int32)[None]
                last = np.minimum(first + (min(size, length) - 1), start + length - 1)
                self._ranges[key] = first, last
        return self._ranges[key]

    def _range(self, index: int, rows: slice, columns: Any) -> tuple[Array, Array]:
        axis = self.vectors.sides[index][0]
        if not axis:
            value = self.vectors.side(index)[:, :, None]
            return value, value
        low, high = self._ends(index)
        if axis == "q":
            return low[:, rows, None], high[:, rows, None]
        return low[:, None, columns], high[:, None, columns]

    def _dense_states(self, term: tuple[Any, ...]) -> Array:
        if term[1] not in self._dense:
            xp, grid = self.xp, self.vectors.grid
            if xp is np and grid.in_order("q") and grid.in_order("k"):
                visible = table_of(grid, term[1], EVERY, slice(grid.q_len), slice(grid.kv_len))
            else:
                visible = cells_at(self.vectors, lambda vector, _: vector, (term,))

            def reduced(reduce: Any) -> Array:
                by_query = _reduce_tiles(xp, reduce, visible.mT, self.sizes["q"])  # whole rows
                return _reduce_tiles(xp, reduce, by_query.mT, self.sizes["k"])

            self._dense[term[1]] = self._state(reduced(xp.any), reduced(xp.all))
        return self._dense[term[1]]

    def states(self, rows: slice = EVERY, columns: Any = EVERY) -> Array:
        """int8 states of some tiles, broadcastable to `(batch, rows, columns)`."""
        xp, vectors = self.xp, self.vectors

        def term(kind: str, what: Any, left: int, right: int) -> Array:
            unknown = vectors.planning and any(vectors.side(i) is None for i in (left, right))
            if kind == "fn" or unknown:
                return self._mixed
            if kind == "dense":
                if vectors.planning and not is_host(vectors.grid.values[what]):
                    return self._mixed
                return self._dense_states((kind, what, left, right))[:, rows, :][:, :, columns]
            a_low, a_high = self._range(left, rows, columns)
            b_low, b_high = self._range(right, rows, columns)
            if what == "==":
                overlap = (a_low <= b_high) & (b_low <= a_high)
                return self._state(overlap, overlap & (a_low == a_high) & (b_low == b_high))
            # An ordering holds for all pairs if it holds at both extremes, and for some if at one.
            return self._state(COMPARE[what](a_low, b_high), COMPARE[what](a_high, b_low))

        return run(
            self._instructions, term, self._visible, xp.minimum, xp.maximum, lambda x: VISIBLE - x
        )

    def all(self) -> Array:
        """Every tile's state, as a new `(batch or 1, rows, columns)` array."""
        xp, batch = self.xp, self.vectors.grid.batch
        shape = (1 if batch is None else batch, *self.shape)
        result = xp.zeros(shape, dtype=xp.int8, device=self.vectors.target.device)
        if 0 in shape:
            return result
        if self.vectors.target.library != "numpy":
            return result + self.states()
        if result.size <= _FEW or shape[1] <= _BAND:
            result[...] = self.states()
            return result
        # A tall tile that is hidden or visible settles all the tiles in it.
        tall = Tiles(self.vectors, self.sizes["q"] * _BAND, self.sizes["k"], self._instructions)
        for band, states in enumerate(tall.all().swapaxes(0, 1)):
            rows = slice(band * _BAND, (band + 1) * _BAND)
            result[:, rows] = states[:, None]
            (unsure,) = (states == MIXED).any(0).nonzero()
            if len(unsure):
                columns = slice(unsure[0], unsure[-1] + 1)
                result[:, rows, columns] = self.states(rows, columns)
        return result
