"""Attention for plain CPU tensors: each band goes to torch's fused kernel with its live keys alone.

That kernel adds a bias and multiplies hidden weights, so a hidden NaN would spread. Results are
therefore checked, and any that is not finite is computed again in the portable form.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array, target_of, wide_dtype
from attnmask._backends import blocks, portable
from attnmask._backends.on_torch.memory import empty
from attnmask._backends.walk import places
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, Plan, banded_plans
from attnmask._layout.stencil import Stencils
from attnmask._layout.vectors import Vectors

_FORWARD = torch._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_NARROW = 64  # with few keys and no bias, the kernel turns a row of NaN scores into zeros


def _bands(q: Array, grid: Grid) -> Iterator[tuple[slice, Plan, Band]]:
    for plan in banded_plans(grid, q.shape[0] * q.shape[1] * q.shape[3], 64, 256):
        batch = slice(None) if plan.row is None else slice(plan.row, plan.row + 1)
        for band in plan.bands:
            yield batch, plan, band


class _Biases:
    """Each band's additive mask and empty rows. Consecutive bands of a window share theirs."""

    def __init__(self, q: Array, grid: Grid) -> None:
        self._stencils = Stencils(grid, target_of(q))
        self._dtype = np.float64 if q.dtype is torch.float64 else np.float32
        self._key: Any = None
        self._last: tuple[Array, Array] = (None, None)

    def of(self, plan: Plan, band: Band) -> tuple[Array, Array]:
        if not band.mixed and band.width >= _NARROW:
            return None, None
        height = band.rows.stop - band.rows.start
        keys = [(self._stencils.key(plan, band.rows, columns), at) for columns, at in band.mixed]
        if (height, band.width, keys) != self._key or not all(key for key, _ in keys):
            self._key, self._last = (height, band.width, keys), self._make(plan, band, height)
        return self._last

    def _make(self, plan: Plan, band: Band, height: int) -> tuple[Array, Array]:
        parts = [
            (self._stencils.hidden(plan, band.rows, columns), at) for columns, at in band.mixed
        ]
        batch = max([len(hidden) for hidden, _ in parts], default=1)
        bias = np.zeros((batch, height, band.width), self._dtype)
        for hidden, at in parts:
            np.copyto(bias[:, :, at], -np.inf, where=hidden)
        idle = None
        if sum(at.stop - at.start for _, at in parts) == band.width:  # no key is seen by all
            rows = bias.max(axis=-1) < 0
            idle = torch.from_numpy(rows[:, None]) if rows.any() else None
        return torch.from_numpy(bias[:, None]), idle


def _for_kernel(x: Array, width: int) -> Array:
    """The kernel needs dense rows, and one width for keys and values."""
    if x.shape[3] < width:
        return torch.nn.functional.pad(x, (0, width - x.shape[3])).contiguous()
    if x.stride(3) == 1 and x.stride(2) >= width:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _is_flag(grid: Grid) -> bool:
    """Whether `is_causal=True` says it all."""
    diagonals = grid.diagonals
    return bool(diagonals and diagonals[0] <= -grid.q_len and not diagonals[1]) and (
        grid.kv_len >= _NARROW and not 192 < grid.q_len < 2048  # there, bands skip more
    )


def _finite(*tensors: Array) -> bool:
    return all(math.isfinite(x.sum(dtype=wide_dtype(torch, x.dtype))) for x in tensors)


def forward(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    width = max(q.shape[3], v.shape[3])
    output, lse = _fused_forward(*[_for_kernel(x, width) for x in (q, k, v)], grid, scale)
    if width > v.shape[3]:
        output = output[..., : v.shape[3]].contiguous()
    if _finite(output):
        return output, lse
    with torch.autocast("cpu", enabled=False):
        return portable.attention(q, k, v, grid, scale)


def _fused_forward(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    if _is_flag(grid):
        return _FORWARD(q, k, v, is_causal=True, scale=scale)
    output, lse = empty(q, q.shape), q.new_empty(q.shape[:3], dtype=wide_dtype(torch, q.dtype))
    biases = _Biases(q, grid)
    for batch, plan, band in _bands(q, grid):
        index = (batch, slice(None), band.rows)
        if not band.live:
            output[index], lse[index] = 0, -math.inf
            continue
        keys, values = (portable.gather(torch, x[batch], band.live) for x in (k, v))
        bias, idle = biases.of(plan, band)
        output[index], lse[index] = _FORWARD(q[index], keys, values, attn_mask=bias, scale=scale)
        if idle is not None:
            lse[index].masked_fill_(idle, -math.inf)
    return output, lse


def backward(
    q: Array,
    k: Array,
    v: Array,
    output: Array,
    lse: Array,
    d_output: Array,
    d_lse: Array,
    grid: Grid,
    scale: float,
) -> list[Array]:
    """The gradients of q, k and v. Either incoming gradient may be None."""
    if d_output is None:
        d_output = torch.zeros_like(output)
    if d_lse is None:  # the kernel has no input for it
        width = max(q.shape[3], v.shape[3])
        padded = [_for_kernel(x, width) for x in (q, k, v, output, d_output)]
        grads = _fused_backward(padded, lse.masked_fill(lse == -math.inf, 0), grid, scale)
        if _finite(*grads):
            return [g[..., : x.shape[3]].to(x.dtype) for g, x in zip(grads, (q, k, v), strict=True)]
    target = target_of(q)
    vectors, terms = (
        Vectors(grid, target),
        blocks.row_terms(target.xp, output, lse, d_output, d_lse),
    )

    def block(index: Any, keys: Array, values: Array, plan: Plan, band: Band) -> Any:
        visible, rows = portable.band_cells(vectors, band, plan.row), [x[index] for x in terms]
        return blocks.attend_backward(target.xp, q[index], keys, values, visible, scale, rows)

    with torch.autocast("cpu", enabled=False):
        return [grad.to(q.dtype) for grad in _accumulate(q, k, v, grid, block)]


def _fused_backward(tensors: list[Array], lse: Array, grid: Grid, scale: float) -> list[Array]:
    q, k, v, output, d_output = tensors
    if _is_flag(grid):
        return list(_BACKWARD(d_output, q, k, v, output, lse, 0.0, True, scale=scale))
    biases = _Biases(q, grid)

    def block(index: Any, keys: Array, values: Array, plan: Plan, band: Band) -> Any:
        saved = (q[index], keys, values, output[index], lse[index])
        bias, _ = biases.of(plan, band)
        return _BACKWARD(d_output[index], *saved, 0.0, False, attn_mask=bias, scale=scale)

    return _accumulate(q, k, v, grid, block)


def _accumulate(q: Array, k: Array, v: Array, grid: Grid, block: Any) -> list[Array]:
    """Sum each band's gradients into one buffer per input, in float32 or better."""
    wide = q.new_empty(0, dtype=wide_dtype(torch, q.dtype))
    d_q, d_k, d_v = (empty(wide, x.shape).zero_() for x in (q, k, v))
    for batch, plan, band in _bands(q, grid):
        if not band.live:
            continue
        index = (batch, slice(None), band.rows)
        keys, values = (portable.gather(torch, x[batch], band.live) for x in (k, v))
        d_q[index], d_keys, d_values = block(index, keys, values, plan, band)
        for columns, at in places(band):
            d_k[batch, :, columns].add_(d_keys[:, :, at])
            d_v[batch, :, columns].add_(d_values[:, :, at])
    return [d_q, d_k, d_v]
