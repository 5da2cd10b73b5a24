"""The bands that attention hands to torch's fused CPU kernel, and their biases."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array, bits_of, lasting_tensor
from attnmask._backends.drawing import draw
from attnmask._backends.on_torch.cpu.select import CPU
from attnmask._layout.cache import CACHE
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, Plan, banded_plans
from attnmask._layout.stencil import Stencils, scattered

_RUN = 32  # bands in one call, whose result should still be in cache when it is copied
NARROW = 32  # with few keys and no bias, the kernel turns a row of NaN scores into zeros
_FILLS = [bits_of(-np.inf, dtype) for dtype in (np.float32, np.float64)]


def is_small(q: Array, grid: Grid) -> bool:
    """Whether planning would take longer than the work that it could skip."""
    rows = max(grid.q_len, 8)  # fewer wait for memory
    terms: int = q.numel() // grid.q_len * rows * grid.kv_len
    if grid.diagonals is not None:
        return terms <= 1 << 21
    return terms <= 1 << 25 or max(grid.q_len, grid.kv_len) <= 48


def bands_of(q: Array, grid: Grid, lowest: int = 64) -> Iterator[tuple[slice, Plan, Band]]:
    batch, heads, q_len, width = q.shape
    if q_len <= 128 and grid.kv_len <= 256:
        lowest = 128  # one call is quicker than two that skip a little
    for plan in banded_plans(grid, batch * heads * width // 16, lowest, 256):
        for band in plan.bands:
            yield plan.batch, plan, band


def alike(bands: list[Any], grid: Grid, batch: int) -> Iterator[list[Any]]:
    """Runs of bands that differ only by a shift along the diagonal, as a window's do."""

    def shape(item: tuple[int, Any]) -> Any:
        number, (_, _, band) = item
        if grid.diagonals is None or not band.live:
            return number
        rows = band.rows
        return (rows.stop - rows.start, band.live[0].start - rows.start, band.width, number // _RUN)

    for _, group in itertools.groupby(enumerate(bands), shape):
        run = [item for _, item in group]
        yield from [run] if len(run) > batch else [[item] for item in run]


class Biases:
    """Each band's additive mask. Bands with equal cells get the same tensor."""

    def __init__(self, q: Array, grid: Grid) -> None:
        self._stencils, self._fill = Stencils(grid, CPU), _fill(q)
        self._key: Any = None
        self._last: Array = None

    def of(self, plan: Plan, band: Band) -> Array:
        if not band.mixed and band.width >= NARROW:
            return None
        height = band.rows.stop - band.rows.start
        parts = [(self._stencils.key(plan, band.rows, keys), at.start) for keys, at in band.mixed]
        key = (self._fill.dtype, height, band.width, *parts) if all(x for x, _ in parts) else None
        if key is None or key != self._key:
            self._key, self._last = key, CACHE.get(key)
        if self._last is None:
            self._last = self._make(plan, band, height)
            if len(plan.bands) <= 4:  # a long plan's biases would only flush the cache
                CACHE.keep(key, self._last, self._last.nbytes)
        return self._last

    def _make(self, plan: Plan, band: Band, height: int) -> Array:
        if scattered(band):
            parts = [(self._stencils.packed(plan, band), slice(0, band.width))]
        else:
            parts = [(self._stencils.hidden(plan, band.rows, keys), at) for keys, at in band.mixed]
        batch = max([len(hidden) for hidden, _ in parts], default=1)
        bits = np.zeros((batch, 1, height, band.width), self._fill.dtype)
        for hidden, at in parts:
            np.multiply(hidden, self._fill, bits[:, 0, :, at])
        return _floats(bits)


def whole_bias(q: Array, grid: Grid) -> Array:
    """The additive mask of all cells, for work too small to plan. None for shards that hide all."""
    fill, key = _fill(q), grid.key
    key = key and (whole_bias, key, fill.itemsize)
    bias = CACHE.get(key)
    if bias is None:
        bits = np.empty(grid.shape, fill.dtype)
        draw(bits, grid, CPU, fill)
        if grid.formula.placement and bits.item(-1) and np.count_nonzero(bits) == bits.size:
            bias = CACHE.keep(key, False, grid.key_bytes)
        else:
            bias = CACHE.keep(key, _floats(bits), bits.nbytes + grid.key_bytes)
    return None if bias is False else bias


def _fill(q: Array) -> np.ndarray:
    """The bits of -inf, in the dtype that the kernel takes a bias in."""
    return _FILLS[q.dtype is torch.float64]


def _floats(bits: np.ndarray) -> Array:
    return lasting_tensor(bits.view(np.float64 if bits.itemsize == 8 else np.float32))
