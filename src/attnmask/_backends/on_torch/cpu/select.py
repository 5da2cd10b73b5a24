"""Selecting cells in CPU tensors, and the small tensors that are kept for it.

Mixed ranges are selected with an integer clamp whose bounds meet at the fill's bits in hidden cells
and are wide open elsewhere. That is exact to the bit and, unlike `where`, vectorised.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array, Target, lasting_tensor, namespace_named
from attnmask._backends.walk import (
    Block,
    fit,
)
from attnmask._layout.cache import CACHE
from attnmask._layout.grid import Grid
from attnmask._layout.stencil import Diagonals, Stencils, diagonal_stencil
from attnmask._layout.vectors import is_host

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = Target("torch", namespace_named("torch"), "cpu")


def can_read(grid: Grid) -> bool:
    """Whether all of a mask's data is in host memory."""
    return all(map(is_host, grid.values))


def cached(make: Callable[..., Array], *arguments: Any) -> Array:
    key = (make, arguments)
    result = CACHE.get(key)
    if result is None:
        result = make(*arguments)
        CACHE.keep(key, result, result.untyped_storage().nbytes())
    return result


def hidden_cells(*area: int) -> Array:
    return lasting_tensor(diagonal_stencil(*area))


def clamp_bounds(hidden: np.ndarray, dtype: Any, fill: str) -> Array:
    """Lower and upper bounds, stacked on a new first axis. `fill` is hex: -0.0 == 0.0."""
    value = torch.full((), float.fromhex(fill), dtype=dtype, device="cpu")
    bits = value.view(_BITS[dtype.itemsize]).numpy()
    whole = np.iinfo(bits.dtype)
    ends = np.array([whole.min, whole.max], bits.dtype).reshape(2, *[1] * hidden.ndim)
    return lasting_tensor(ends ^ ((ends ^ bits) * hidden))


def diagonal_bounds(area: Diagonals, dtype: Any, fill: str) -> Array:
    return clamp_bounds(diagonal_stencil(*area), dtype, fill)


class Brush:
    """Writes one number into the hidden cells of blocks."""

    def __init__(self, stencils: Stencils, fill: float) -> None:
        self.stencils, self.fill = stencils, fill

    def blank(self, part: Array, block: Block, columns: slice) -> None:
        where, ndim = (block.plan, block.band.rows, columns), part.ndim
        # Bounds are worth making for a large part, if other matrices or other bands will use them.
        shared = self.stencils.repeat or math.prod(part.shape[:-2]) >= 4
        if part.numel() < 8192 or not shared:
            hidden = fit(self.stencils.hidden(*where), block, ndim)
            part.masked_fill_(torch.from_numpy(hidden), self.fill)
            return
        low, high = self.stencils.converted(
            *where, clamp_bounds, part.dtype, self.fill.hex()
        ).unbind()
        if len(low) > 1 or ndim == 2:
            low, high = fit(low, block, ndim), fit(high, block, ndim)
        part.view(low.dtype).clamp_(low, high)

    def blank_packed(self, packed: Array, block: Block) -> None:
        for columns, place in block.band.mixed:
            self.blank(packed[..., place], block, columns)
