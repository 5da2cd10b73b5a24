"""What NumPy's softmax and attention share.

Subtracting each row's maximum costs two passes, and ordinary scores do not need it. So blocks are
exponentiated as they are, and a row whose sum shows overflow, underflow or a NaN is taken from the
portable form instead. The choice is made row by row, so no row's bits depend on another's scores.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from attnmask._arrays import HOST, Array, extremes
from attnmask._backends import portable
from attnmask._backends.on_numpy.threads import share, thread_count
from attnmask._backends.walk import Block, cut
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Plan
from attnmask._layout.vectors import Vectors

IN_CACHE = 1 << 18  # cells in a block
_LEAST_SUM = 1e-10


def keep_bits(hidden: np.ndarray, size: int, by_key: bool) -> Array:
    """All ones where visible, to be and-ed with the bits of weights."""
    bits = np.subtract(hidden.mT if by_key else hidden, 1, dtype=f"i{size}", order="C")
    return bits[:, :, None, :] if by_key else bits


def odd_rows(total: np.ndarray, mixed: np.ndarray | None = None) -> np.ndarray | None:
    """The rows that need the portable form, by their sums of weights and values. None if none."""
    least, most = extremes(total)
    if mixed is not None:
        most += sum(extremes(mixed))
    if least >= _LEAST_SUM and math.isfinite(most):
        return None
    ordinary = (total >= _LEAST_SUM) & (total < math.inf)
    return ~(ordinary if mixed is None else ordinary & np.isfinite(mixed).all(-1))


def live_cells(grid: Grid, block: Block) -> Array:
    """A block's live cells, for the portable form."""
    visible = portable.band_cells(Vectors(grid, HOST), block.band, block.plan.batch)
    return visible if len(visible) == 1 else visible[block.lead[0]]


def run_blocks(
    work: Callable[[Sequence[Block]], None],
    schedule: Sequence[Plan],
    lead: Sequence[int],
    group: int,
    cost: int,
) -> None:
    """Share out blocks that stay in cache. One cell takes as long as copying `cost` cells."""
    live = sum((b.rows.stop - b.rows.start) * b.width for plan in schedule for b in plan.bands)
    cells = live * math.prod(lead) * group // len(schedule)
    threads = thread_count(cells * cost)
    budget = min(IN_CACHE, cells // threads + 1) // group
    share(work, cut(schedule, lead, budget), threads)
