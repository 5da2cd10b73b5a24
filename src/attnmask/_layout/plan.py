"""Plans: for each band of query rows, the keys to skip, to take whole, and to test cell by cell."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from attnmask._layout.cache import BUDGET, CACHE
from attnmask._layout.cells import EVERY
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import HIDDEN, MIXED, VISIBLE, Tiles
from attnmask._layout.vectors import Vectors

TINY = 1 << 19  # below this much work, testing every cell is quicker than planning
_WIDTH = 16  # keys per tile
_SHORT = 48  # a run of fewer keys than this is not worth a step of its own
_GROUP = 32  # bands that are planned at a time
_ROW_WORK = 1 << 19  # from this much work per batch row, each row gets its own plan


class Band(NamedTuple):
    """Query rows and their keys. `live` and `dead` cover all the keys; `mixed` lies in `live`."""

    rows: slice
    live: tuple[slice, ...]
    dead: tuple[slice, ...]
    mixed: tuple[tuple[slice, slice], ...]  # among all keys, and among the live ones side by side
    width: int  # live keys


class Plan(NamedTuple):
    """Bands for one batch row, or for all of them if `batch` is `EVERY`."""

    batch: slice
    bands: tuple[Band, ...]
    token: object  # stands for the plan in cache keys; None if its cells must not be cached


def _band(rows: slice, runs: Iterable[tuple[int, int, int]], kv_len: int) -> Band:
    """A band from its mixed and visible runs `(start, stop, state)`, in order."""
    live: list[slice] = []
    dead: list[slice] = []
    mixed: list[tuple[slice, slice]] = []
    end = width = 0
    for start, stop, state in runs:
        if start >= stop:
            continue
        if start > end:
            dead.append(slice(end, start))
        live.append(slice(live.pop().start if live and start == end else start, stop))
        if state == MIXED:
            first = mixed.pop()[0].start if mixed and mixed[-1][0].stop == start else start
            mixed.append((slice(first, stop), slice(width + first - start, width + stop - start)))
        end, width = stop, width + stop - start
    if end < kv_len:
        dead.append(slice(end, kv_len))
    return Band(rows, tuple(live), tuple(dead), tuple(mixed), width)


def diagonal_bands(q_len: int, kv_len: int, low: int, high: int, height: int) -> Iterator[Band]:
    """Bands of a causal mask or a window, whose edges follow from arithmetic."""
    for top in range(0, q_len, height):
        bottom = min(top + height, q_len)
        start, stop = max(top + low, 0), min(bottom + high, kv_len)
        left, right = min(bottom - 1 + low, stop), max(top + high + 1, start)
        # Test whole squares, whose rows suit vector instructions.
        start, right = start - (0 < start < left < stop), right - (start < right < stop)
        left, right = max(left, start), min(right, stop)
        runs = [(start, left, MIXED), (left, right, VISIBLE), (right, stop, MIXED)]
        yield _band(slice(top, bottom), runs if left <= right else [(start, stop, MIXED)], kv_len)


def _runs(states: np.ndarray, columns: np.ndarray, kv_len: int) -> list[list[Any]]:
    """For each row of tile states, its runs of keys that are not hidden."""
    result: list[list[Any]] = [[] for _ in states]
    if not states.size:
        return result
    breaks = np.ones((len(states), len(columns) + 1), dtype=bool)
    breaks[:, 1:-1] = (states[:, 1:] != states[:, :-1]) | (np.diff(columns) != 1)
    shown = states != HIDDEN
    rows, first = np.nonzero(breaks[:, :-1] & shown)
    last = np.nonzero(breaks[:, 1:] & shown)[1]
    starts, stops = columns[first] * _WIDTH, np.minimum((columns[last] + 1) * _WIDTH, kv_len)
    kinds = np.where(stops - starts < _SHORT, MIXED, states[rows, first])
    for row, *run in zip(*(x.tolist() for x in (rows, starts, stops, kinds)), strict=True):
        runs = result[row]
        if runs and 0 < run[0] - runs[-1][1] < _SHORT:
            runs.append((runs[-1][1], run[0], MIXED))
        runs.append(run)
    return result


def _tiled_bands(grid: Grid, height: int, by_row: bool) -> list[list[Band]]:
    """Bands of any mask. A coarse pass drops most keys first, which keeps long ones cheap."""
    vectors = Vectors(grid)
    tiles = Tiles(vectors, height, _WIDTH)
    count, columns = tiles.shape[0], np.arange(tiles.shape[1])
    group = count if count * len(columns) <= 1 << 15 else _GROUP
    coarse = Tiles(vectors, height * group, _WIDTH) if group < count else None
    plans: list[list[Band]] = [[] for _ in range(grid.batch or 1 if by_row else 1)]
    for first in range(0, count, group):
        live = columns
        if coarse is not None:
            some = coarse.states(slice(first // group, first // group + 1)).any(axis=(0, 1))
            live = columns[np.broadcast_to(some, columns.shape)]
        states = tiles.states(slice(first, first + group), live)
        if not by_row and len(states) > 1:
            least = states.min(axis=0, keepdims=True)
            states = np.where(least == states.max(axis=0), least, MIXED)
        states = np.broadcast_to(states, (len(plans), min(group, count - first), len(live)))
        for bands, row_states in zip(plans, states, strict=True):
            for i, runs in enumerate(_runs(row_states, live, grid.kv_len), first):
                rows = slice(i * height, min((i + 1) * height, grid.q_len))
                bands.append(_band(rows, runs, grid.kv_len))
    return plans


def plans(grid: Grid, height: int, weight: int, *, by_row: bool = True) -> tuple[Plan, ...]:
    """Plans with bands of `height` rows, for an operation that does `weight` work per cell."""
    q_len, kv_len, diagonals = grid.q_len, grid.kv_len, grid.diagonals
    work, batch = max(weight, 1) * q_len * kv_len, grid.batch or 1
    tiny = diagonals is None and (work <= TINY or max(q_len, kv_len) <= _SHORT)
    by_row = (
        by_row and batch > 1 and not tiny and work // batch >= _ROW_WORK and kv_len > 2 * _SHORT
    )
    cells = grid.key
    key = cells and ("plan", cells, 0 if tiny else height, by_row)
    result: tuple[Plan, ...] | None = CACHE.get(key)
    if result is not None:
        return result
    if diagonals:
        lists = [list(diagonal_bands(q_len, kv_len, *diagonals, height))]
    elif tiny:
        lists = [[_band(slice(0, q_len), [(0, kv_len, MIXED)], kv_len)]]
    else:
        lists = _tiled_bands(grid, height, by_row)
    result = tuple(
        Plan(slice(row, row + 1) if by_row else EVERY, tuple(bands), key and object())
        for row, bands in enumerate(lists)
    )
    spans = sum(2 + len(b.live) + len(b.dead) + 2 * len(b.mixed) for bands in lists for b in bands)
    return CACHE.keep(key, result, 128 * spans + grid.key_bytes, BUDGET * 3 // 4)


def banded_plans(grid: Grid, weight: int, lowest: int, tallest: int) -> tuple[Plan, ...]:
    """Plans for attention. Tall bands suit matrix products, but waste more of a narrow pattern."""
    result = plans(grid, lowest, weight)
    if grid.q_len <= lowest:
        return result
    widths = [band.width for plan in result for band in plan.bands]
    height = lowest
    while height < min(tallest, grid.q_len) and 12 * height * len(widths) <= sum(widths):
        height *= 2
    return result if height == lowest else plans(grid, height, weight)
