"""Attention for plain CPU tensors: each band goes to torch's fused kernel with its live keys alone.

That kernel adds a bias and multiplies hidden weights, so a hidden NaN would spread. Results are
therefore checked, and any that is not finite is computed again in the portable form.
"""

import math
from typing import Any

import torch

from attnmask._arrays import Array, target_of, wide_dtype
from attnmask._backends import blocks, portable
from attnmask._backends.on_torch.cpu.bands import (
    NARROW,
    Biases,
    alike,
    bands_of,
    is_small,
    whole_bias,
)
from attnmask._backends.on_torch.memory import empty
from attnmask._backends.walk import places
from attnmask._layout.cells import EVERY
from attnmask._layout.grid import Grid
from attnmask._layout.plan import Band, Plan
from attnmask._layout.vectors import Vectors

_FORWARD = torch._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _for_kernel(x: Array, width: int) -> Array:
    """The kernel needs dense rows, and one width for keys and values."""
    if x.shape[3] < width:
        return torch.nn.functional.pad(x, (0, width - x.shape[3])).contiguous()
    strides = x.stride()
    if strides[3] == 1 and strides[2] >= width:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _flag(grid: Grid) -> bool | None:
    """`is_causal`, if that alone is exact, and quicker than bands. Then no key is left unseen."""
    if grid.diagonals is None or grid.kv_len < NARROW or grid.diagonals[0] > 1 - grid.q_len:
        return None
    if grid.diagonals[1] >= grid.kv_len - 1:
        return False
    causal = grid.diagonals[1] == 0 and grid.q_len >= grid.kv_len
    return True if causal and not 192 < grid.q_len < 2048 else None


def _finite(x: Array) -> bool:
    return math.isfinite((x.sum() if x.itemsize > 2 else x.sum(dtype=torch.float32)).item())


def forward(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    widths, flag = (q.shape[3], v.shape[3]), _flag(grid)
    width = max(widths)
    inputs = _for_kernel(q, width), _for_kernel(k, width), _for_kernel(v, width)
    if flag is not None:
        output, lse = _FORWARD(*inputs, 0.0, flag, scale=scale)
    elif is_small(q, grid) and (bias := whole_bias(q, grid)) is not None:
        output, lse = _biased(*inputs, bias, scale)
    else:
        output, lse = _banded_forward(*inputs, grid, scale)
    if width > widths[1]:
        output = output[..., : widths[1]].contiguous()
    # In half precision the kernel gives zeros for a score of +inf, which only the lse then shows.
    if (flag is not None or _finite(output)) and (q.itemsize > 2 or lse.max() < math.inf):
        return output, lse
    with torch.autocast("cpu", enabled=False):
        return portable.attention(q, k, v, grid, scale)


def _biased(q: Array, k: Array, v: Array, bias: Array, scale: float) -> tuple[Array, Array]:
    output, lse = _FORWARD(q, k, v, attn_mask=bias, scale=scale)
    if bias is not None and lse.count_nonzero().item() < lse.numel():  # an empty row has lse 0
        lse.masked_fill_(bias.amax(-1) == -math.inf, -math.inf)
    return output, lse


def _banded_forward(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    biases, bands = Biases(q, grid), list(bands_of(q, grid, 32 if grid.diagonals else 64))

    def attend(q: Array, k: Array, v: Array, plan: Plan, band: Band) -> tuple[Array, Array]:
        return _biased(q, k, v, biases.of(plan, band), scale)

    def live(x: Array, band: Band) -> Array:
        return portable.gather(torch, x, band.live) if band.dead else x

    if len(bands) == 1 and bands[0][2].live:
        _, plan, band = bands[0]
        return attend(q, live(k, band), live(v, band), plan, band)
    output, lse = empty(q, q.shape), q.new_empty(q.shape[:3], dtype=wide_dtype(torch, q.dtype))
    for run in alike(bands, grid, q.shape[0]):
        batch, plan, band = run[0]
        index = (batch, slice(None), slice(band.rows.start, run[-1][2].rows.stop))
        if not band.live:
            output[index], lse[index] = 0, -math.inf
        elif len(run) == 1:
            keys, values = (live(x if batch is EVERY else x[batch], band) for x in (k, v))
            output[index], lse[index] = attend(q[index], keys, values, plan, band)
        else:  # overlapping views make the bands a batch
            height, span = (
                band.rows.stop - band.rows.start,
                slice(band.live[0].start, run[-1][2].live[0].stop),
            )
            queries, outputs, lses = (
                x[index].unflatten(2, (-1, height)).transpose(1, 2) for x in (q, output, lse)
            )
            keys, values = (
                x[:, :, span].unfold(2, band.width, height).transpose(1, 2).mT for x in (k, v)
            )
            for row in range(q.shape[0]):
                outputs[row], lses[row] = attend(queries[row], keys[row], values[row], plan, band)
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
        if _flag(grid) is not None or all(map(_finite, grads)):
            return [g[..., : x.shape[3]].to(x.dtype) for g, x in zip(grads, (q, k, v), strict=True)]
    target = target_of(q)
    vectors, terms = (
        Vectors(grid, target),
        blocks.row_terms(target.xp, output, lse, d_output, d_lse),
    )

    def block(index: Any, keys: Array, values: Array, plan: Plan, band: Band) -> Any:
        visible, rows = portable.band_cells(vectors, band, plan.batch), [x[index] for x in terms]
        return blocks.attend_backward(target.xp, q[index], keys, values, visible, scale, rows)

    with torch.autocast("cpu", enabled=False):
        return [grad.to(q.dtype) for grad in _accumulate(q, k, v, grid, block)]


def _fused_backward(tensors: list[Array], lse: Array, grid: Grid, scale: float) -> list[Array]:
    q, k, v, output, d_output = tensors
    if (flag := _flag(grid)) is not None:
        return list(_BACKWARD(d_output, q, k, v, output, lse, 0.0, flag, scale=scale))
    biases = Biases(q, grid)

    def block(index: Any, keys: Array, values: Array, plan: Plan, band: Band) -> Any:
        saved = (q[index], keys, values, output[index], lse[index])
        bias = biases.of(plan, band)
        return _BACKWARD(d_output[index], *saved, 0.0, False, attn_mask=bias, scale=scale)

    return _accumulate(q, k, v, grid, block)


def _accumulate(q: Array, k: Array, v: Array, grid: Grid, block: Any) -> list[Array]:
    """Sum each band's gradients into one buffer per input, in float32 or better."""
    bands = list(bands_of(q, grid))
    if len(bands) == 1 and not bands[0][2].dead:
        return list(block(slice(None), k, v, *bands[0][1:]))
    wide = q.new_empty(0, dtype=wide_dtype(torch, q.dtype))
    d_q, d_k, d_v = (empty(wide, x.shape).zero_() for x in (q, k, v))
    for batch, plan, band in bands:
        if not band.live:
            continue
        index = (batch, slice(None), band.rows)
        keys, values = (portable.gather(torch, x[batch], band.live) for x in (k, v))
        d_q[index], d_keys, d_values = block(index, keys, values, plan, band)
        for columns, at in places(band):
            d_k[batch, :, columns].add_(d_keys[:, :, at])
            d_v[batch, :, columns].add_(d_values[:, :, at])
    return [d_q, d_k, d_v]


def merge(outputs: list[Array], lses: list[Array]) -> tuple[Array, Array] | None:
    """Parts joined two at a time. None unless all rows have keys in all."""
    output, lse = outputs[0], lses[0]
    if (
        len(outputs) < 2
        or output.itemsize < 4
        or any(x.dtype != output.dtype for x in outputs + lses)
    ):
        return None
    for other, other_lse in zip(outputs[1:], lses[1:], strict=True):
        gap = other_lse - lse
        if not _finite(gap.detach()):
            return None
        gap, lse = gap.unsqueeze(-1), lse.logaddexp(other_lse)
        output = (output * gap.neg().sigmoid_()).addcmul_(other, gap.sigmoid())
    return output, lse
