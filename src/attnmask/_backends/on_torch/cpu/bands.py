"""The bands that attention hands to torch's fused CPU kernel, and their biases."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array, lasting_tensor
from attnmask._backends.on_torch.cpu.select import CPU
from attnmask._layout.cache import CACHE
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, Plan, banded_plans
from attnmask._layout.stencil import Stencils, scattered

_RUN = 32  # bands in one call, whose result should still be in cache when it is copied
NARROW = 32  # with few keys and no bias, the kernel turns a row of NaN scores into zeros


def bands_of(q: Array, grid: Grid, lowest: int = 64) -> Iterator[tuple[slice, Plan, Band]]:
    batch, heads, q_len, width = q.shape
    if q_len <= 128 and grid.kv_len <= 256:
        lowest = 128  # one call is quicker than two that skip a little
    for plan in banded_plans(grid, batch * heads * width // 16, lowest, 256):
        rows = slice(None) if plan.row is None else slice(plan.row, plan.row + 1)
        for band in plan.bands:
            yield rows, plan, band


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
    """Each band's additive mask and empty rows. Bands with equal cells get the same tensors."""

    def __init__(self, q: Array, grid: Grid) -> None:
        self._stencils = Stencils(grid, CPU)
        self._dtype = np.float64 if q.dtype is torch.float64 else np.float32
        self._key: Any = None
        self._last: tuple[Array, Array] = (None, None)

    def of(self, plan: Plan, band: Band) -> tuple[Array, Array]:
        if not band.mixed and band.width >= NARROW:
            return None, None
        height = band.rows.stop - band.rows.start
        parts = [(self._stencils.key(plan, band.rows, keys), at.start) for keys, at in band.mixed]
        key = (self._dtype, height, band.width, *parts) if all(x for x, _ in parts) else None
        if key is None or key != self._key:
            self._key, self._last = key, CACHE.get(key) or self._make(plan, band, height, key)
        return self._last

    def _make(self, plan: Plan, band: Band, height: int, key: Any) -> tuple[Array, Array]:
        if scattered(band):
            parts = [(self._stencils.packed(plan, band), slice(0, band.width))]
        else:
            parts = [(self._stencils.hidden(plan, band.rows, keys), at) for keys, at in band.mixed]
        batch = max([len(hidden) for hidden, _ in parts], default=1)
        bias = np.zeros((batch, 1, height, band.width), self._dtype)
        for hidden, at in parts:
            np.copyto(bias[:, 0, :, at], -np.inf, where=hidden)
        idle = None
        if sum(at.stop - at.start for _, at in parts) == band.width:  # no key is seen by all
            rows: Array = functools.reduce(
                np.logical_and, [hidden.all(axis=-1) for hidden, _ in parts]
            )
            idle = lasting_tensor(rows[:, None]) if rows.any() else None
        worth_keeping = len(plan.bands) <= 4  # a long plan's biases would only flush the cache
        return CACHE.keep(key if worth_keeping else None, (lasting_tensor(bias), idle), bias.nbytes)
