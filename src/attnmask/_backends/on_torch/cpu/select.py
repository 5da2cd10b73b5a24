"""Selecting cells in CPU tensors, and the small tensors that are kept for it.

Cells are selected among integers: each is multiplied by 1 or 0, and the fill's bits are added to
the hidden ones. That is one pass, exact to the bit and, unlike `where`, vectorised.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmask._arrays import Array, Target, lasting_tensor, namespace_named
from attnmask._backends.walk import Block, fit
from attnmask._layout.cache import CACHE
from attnmask._layout.diagonals import Diagonals, diagonal_stencil
from attnmask._layout.stencil import Stencils

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = Target("torch", namespace_named("torch"), torch.device("cpu"))


def cached(make: Callable[..., Any], *arguments: Any) -> Any:
    """`make(*arguments)`, whose `nbytes` are counted against the cache."""
    key = (make, arguments)
    result = CACHE.get(key)
    if result is None:
        result = make(*arguments)
        CACHE.keep(key, result, result.nbytes)
    return result


def hidden_cells(*area: int) -> Array:
    return lasting_tensor(diagonal_stencil(*area))


def fill_bits(dtype: Any, fill: str) -> np.ndarray:
    """A number as the integer with the same bits. `fill` is hex, since -0.0 == 0.0 as a key."""
    value = torch.full((), float.fromhex(fill), dtype=dtype, device="cpu")
    return value.view(_BITS[dtype.itemsize]).numpy()


class Selector(NamedTuple):
    """The integers that select a stencil's cells."""

    keep: Array
    fill: Array
    nbytes: int

    def select(self, x: Array, out: Array) -> None:
        bits = x.view(self.keep.dtype)
        torch.addcmul(self.fill, bits, self.keep, out=bits if out is x else out.view(bits.dtype))


def selector(hidden: np.ndarray, dtype: Any, fill: str) -> Selector:
    bits = cached(fill_bits, dtype, fill)
    keep = lasting_tensor((~hidden).astype(bits.dtype))
    return Selector(keep, lasting_tensor(hidden * bits), 2 * keep.nbytes)


def diagonal_selector(area: Diagonals, dtype: Any, fill: str) -> Selector:
    return selector(diagonal_stencil(*area), dtype, fill)


class Brush:
    """Writes one number into the hidden cells of blocks."""

    def __init__(self, stencils: Stencils, fill: float) -> None:
        self.stencils, self.fill = stencils, fill

    def blank(self, part: Array, block: Block, columns: slice) -> None:
        where, ndim = (block.plan, block.band.rows, columns), part.ndim
        # A selector is worth making for a large part, if other matrices or bands will use it.
        shared = self.stencils.repeat or math.prod(part.shape[:-2]) >= 3
        if part.numel() < 8192 or not shared:
            hidden = fit(self.stencils.hidden(*where), block, ndim)
            part.masked_fill_(torch.from_numpy(hidden), self.fill)
            return
        chosen = self.stencils.converted(*where, selector, part.dtype, self.fill.hex())
        if len(chosen.keep) > 1 or ndim == 2:
            chosen = Selector(fit(chosen.keep, block, ndim), fit(chosen.fill, block, ndim), 0)
        chosen.select(part, part)

    def blank_packed(self, packed: Array, block: Block) -> None:
        for columns, place in block.band.mixed:
            self.blank(packed[..., place], block, columns)
