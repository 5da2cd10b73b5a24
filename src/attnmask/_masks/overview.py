"""A mask shrunk to the size of a picture, for text, notebooks and plots alike."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import HOST, Target, entered, to_host
from attnmask._layout.cells import cells_at
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import Tiles
from attnmask._layout.vectors import Vectors

Steps = tuple[int, int]  # how many queries and keys one entry stands for

_EXACT_WORK = 1 << 28  # cells times instructions; beyond it, tiles are judged without their cells
_BAND = 1 << 20  # cells or tiles held at a time


class Overview(NamedTuple):
    """Hidden (0), mixed (1) or visible (2), for each batch row and block of tokens."""

    states: np.ndarray
    steps: Steps
    exact: bool  # if not, "mixed" may also mean that the tiles could not tell

    @property
    def names(self) -> tuple[str, str, str]:
        """What each state means."""
        return "hidden", "partly visible" + ("" if self.exact else ", or unsure"), "visible"


def steps_for(shape: Sequence[int], most: int) -> Steps:
    """The smallest blocks that bring the last two axes of `shape` down to `most` entries."""
    return max(1, -(-shape[-2] // most)), max(1, -(-shape[-1] // most))


def pool(reduce: np.ufunc, cells: np.ndarray, steps: Steps) -> np.ndarray:
    """Reduce each block of a grid; those at the edges may be smaller."""
    height, width = steps
    if height > 1:  # whole rows at a time, which is many times quicker than `reduceat`
        tops = range(0, len(cells), height)
        cells = np.array([reduce.reduce(cells[top : top + height]) for top in tops])
    return reduce.reduceat(cells, range(0, cells.shape[1], width), 1) if width > 1 else cells


def overview(grid: Grid, home: Target, rows: Sequence[int], most: int) -> Overview:
    """Some batch `rows` of a mask in at most `most` entries a side, in O(tokens) memory."""
    steps = steps_for((grid.q_len, grid.kv_len), most)
    work = len(rows) * grid.q_len * grid.kv_len * len(grid.instructions)
    exact = steps == (1, 1) or work <= _EXACT_WORK
    states = np.zeros((len(rows), -(-grid.q_len // steps[0]), -(-grid.kv_len // steps[1])), np.int8)
    if states.size:
        target = HOST if grid.on_host else home
        with entered(target):
            (_from_cells if exact else _from_tiles)(states, Vectors(grid, target), rows, steps)
    return Overview(states, steps, exact)


def _bands(count: int, cost: int) -> Iterator[slice]:
    step = max(1, _BAND // cost)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _from_cells(states: np.ndarray, vectors: Vectors, rows: Sequence[int], steps: Steps) -> None:
    grid = vectors.grid
    for band in _bands(states.shape[1], steps[0] * grid.kv_len):
        queries = slice(band.start * steps[0], min(band.stop * steps[0], grid.q_len))

        def cut(vector: Any, axis: str, queries: slice = queries) -> Any:
            return vector[:, queries] if axis == "q" else vector

        for state, row in zip(states, rows, strict=True):
            cells = to_host(cells_at(vectors, cut, batch=slice(row, row + 1)))[0]
            cells = np.broadcast_to(cells, (queries.stop - queries.start, grid.kv_len))
            state[band] = pool(np.logical_or, cells, steps)
            state[band] += pool(np.logical_and, cells, steps)


def _from_tiles(states: np.ndarray, vectors: Vectors, rows: Sequence[int], steps: Steps) -> None:
    tiles = Tiles(vectors, *steps)
    for band in _bands(states.shape[1], (vectors.grid.batch or 1) * states.shape[2]):
        part = to_host(tiles.states(band))
        states[:, band] = part if len(part) == 1 else part[list(rows)]
