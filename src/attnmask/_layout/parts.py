"""The part of a grid that one shard or chunk holds, with every token at its global position."""

from typing import Any

import numpy as np

from attnmask._arrays import library_of, target_of
from attnmask._formula.formula import Formula
from attnmask._layout.grid import Grid, GuardedGrid, batched_leaves


def part_of(grid: Grid, batch: slice, rows: slice, columns: slice) -> Grid:
    """The grid of some batch rows, queries and keys. Each slice has a start and a stop."""
    formula, leaves = grid.formula, list(grid.leaves)
    size = (rows.stop - rows.start, columns.stop - columns.start)
    if size == (grid.q_len, grid.kv_len) and grid.batch in (None, 1, batch.stop - batch.start):
        return grid
    offset = grid.kv_len - grid.q_len if formula.placement == "end" else 0
    offset = grid.values[0] if formula.placement == "offset" else offset
    if grid.diagonals is not None:  # only the distance between a query and a key matters
        leaves[:2] = offset + rows.start - columns.start, None
        return GuardedGrid(_placed(formula, "offset"), tuple(leaves), *size)

    values = list(grid.values)
    for index in batched_leaves(formula, values):
        if values[index].shape[0] not in (1, batch.stop - batch.start):
            leaves[index] = values[index] = values[index][batch]
    if formula.placement == "offset":
        offset = values[0]
    if formula.placement != "positions" and size[1] == grid.kv_len:
        leaves[:2] = offset + rows.start, None
        return GuardedGrid(_placed(formula, "offset"), tuple(leaves), *size)

    listed = values[:2] if formula.placement == "positions" else (None, None)
    leaves[:2] = _positions(listed[0], rows, offset), _positions(listed[1], columns, 0)
    for demand in grid.code.demands:
        if demand.step[0] == "from_end":  # left padding counts back from the last key of the part
            _, count = grid.code.sides[demand.source][1][-1]
            leaves[count] = values[count] - (grid.kv_len - size[1])
    return GuardedGrid(_placed(formula, "positions"), tuple(leaves), *size)


def _placed(formula: Formula, placement: str) -> Formula:
    return Formula(formula.program, formula.band, placement, *formula[3:])


def _positions(listed: Any, span: slice, offset: Any) -> Any:
    if listed is not None:
        return listed[..., span]
    if not library_of(offset):
        return np.arange(span.start + offset, span.stop + offset, dtype=np.int32)
    _, xp, device = target_of(offset)
    return offset[..., None] + xp.arange(span.start, span.stop, dtype=offset.dtype, device=device)
