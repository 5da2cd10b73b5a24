"""Writing a whole mask into host memory: as bools, or as the bits of an additive mask."""

import numpy as np

from attnmask._arrays import Target
from attnmask._layout.cells import EVERY
from attnmask._layout.diagonals import diagonal_line, from_line
from attnmask._layout.grid import Grid
from attnmask._layout.host import HostCells
from attnmask._layout.plan import plans
from attnmask._layout.stencil import whole_stencil

_IN_CACHE = 1 << 19  # cells in one step
_PLANNED = 1 << 21  # cells in a matrix, from which skipping pays for a plan


def draw(out: np.ndarray, grid: Grid, target: Target, fill: np.ndarray | None = None) -> None:
    """Set `out` to True where visible. With the bits of a `fill`: to 0, and to those if hidden."""
    if not out.size:
        return
    q_len, kv_len = grid.q_len, grid.kv_len
    if grid.diagonals is not None:
        line = diagonal_line(q_len, kv_len, *grid.diagonals)
        out[...] = from_line(line if fill is None else ~line * fill, q_len, kv_len)
        return
    if not grid.code.batched and grid.offset is not None and q_len > 1 and out.size <= _IN_CACHE:
        # With no data, the same cells will be asked for again.
        stencil = whole_stencil(grid, target, out.ndim)
        if fill is None:
            np.invert(stencil, out)
        else:
            np.multiply(stencil, fill, out)
        return
    stack, cells = out.reshape(-1, q_len, kv_len), HostCells(grid, target)

    def test(batch: slice, rows: slice, columns: slice) -> None:
        if fill is None:
            cells.write(stack[batch, rows, columns], batch, rows, columns)
        else:
            np.multiply(cells.hidden(batch, rows, columns), fill, stack[batch, rows, columns])

    if out.size <= _IN_CACHE:
        test(EVERY, slice(0, q_len), slice(0, kv_len))
    elif q_len <= 128 or q_len * kv_len < _PLANNED:
        height = min(max(_IN_CACHE // kv_len, 16), q_len)
        count = max(_IN_CACHE // (height * kv_len), 1)
        for first in range(0, len(stack), count):
            for top in range(0, q_len, height):
                rows = slice(top, min(top + height, q_len))
                test(slice(first, first + count), rows, slice(0, kv_len))
    else:
        shown, hidden = (True, False) if fill is None else (0, fill)
        for batch, bands, _ in plans(grid, 256, len(stack)):
            for rows, live, dead, mixed, _ in bands:
                for columns in live:
                    stack[batch, rows, columns] = shown
                for columns in dead:
                    stack[batch, rows, columns] = hidden
                for columns, _ in mixed:
                    test(batch, rows, columns)
