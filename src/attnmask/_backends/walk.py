"""Walking a plan over arrays in host memory, which NumPy and torch index alike."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from attnmask._arrays import Array
from attnmask._layout.cells import EVERY
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, Plan


class Block(NamedTuple):
    """One band of some of the matrices in an array."""

    lead: tuple[slice, ...]  # one slice for each leading axis
    plan: Plan
    band: Band


def _slabs(lead: Sequence[int], batch: slice, most: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut leading axes into groups of at most `most` matrices, or of one."""
    axes: list[list[slice]] = []
    for axis in reversed(range(len(lead))):
        size = lead[axis]
        if axis == 0 and batch is not EVERY:
            axes.append([batch])
        elif most >= size:
            axes.append([EVERY])
        else:
            step = -(-size // -(-size // max(most, 1)))
            axes.append([slice(i, i + step) for i in range(0, size, step)])
        most //= size
    return itertools.product(*reversed(axes))


def cut(schedule: Sequence[Plan], lead: Sequence[int], budget: int | None) -> list[Block]:
    """The blocks of plans over leading axes, with about `budget` live cells each at most."""
    result = []
    for plan in schedule:
        most = math.prod(lead)
        if budget is not None:
            most = budget // max(1, *[(b.rows.stop - b.rows.start) * b.width for b in plan.bands])
        result += [
            Block(i, plan, band) for i in _slabs(lead, plan.batch, most) for band in plan.bands
        ]
    return result


def unplanned(grid: Grid, size: int) -> bool:
    """Whether `size` cells are done soonest in one step: they are few, or the matrices small."""
    return 0 < size and (
        size <= 1 << 16
        or max(grid.q_len, grid.kv_len) <= 128
        or (grid.q_len <= 16 and not grid.diagonals)
    )


def fit(stencil: Array, block: Block, ndim: int) -> Array:
    """A block's part of a `(batch or 1, ...)` stencil, its batch on the first of `ndim` axes."""
    if len(stencil) == 1:
        return stencil[0]
    return stencil[(block.lead[0], *[None] * (ndim - stencil.ndim))]


def paint(
    out: Array,
    scores: Array,
    blocks: Sequence[Block],
    fill: float,
    blank: Callable[[Array, Block, slice], None],
) -> None:
    """Write masked `scores` to `out`. `blank(part, block, columns)` fills a mixed range's cells."""
    for block in blocks:
        lead, _, (rows, live, dead, mixed, _) = block
        if scores is not out:
            for columns in live:
                index = (*lead, rows, columns)
                out[index] = scores[index]
        for columns, _ in mixed:
            blank(out[(*lead, rows, columns)], block, columns)
        for columns in dead:
            out[(*lead, rows, columns)] = fill


def places(band: Band) -> Iterator[tuple[slice, slice]]:
    """Each live range, and where it lies when they are put side by side."""
    start = 0
    for columns in band.live:
        stop = start + columns.stop - columns.start
        yield columns, slice(start, stop)
        start = stop


def live_rows(
    out: Array, scores: Array, blocks: Sequence[Block]
) -> Iterator[tuple[Block, Array, Array]]:
    """Each block that has live keys, with its rows of `scores` and `out`. Dead ranges become 0."""
    for block in blocks:
        index = (*block.lead, block.band.rows)
        target = out[index]
        if block.band.live:
            yield block, scores[index], target
        for columns in block.band.dead:
            target[..., columns] = 0
