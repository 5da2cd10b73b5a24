"""torch on an accelerator: chooses a path for each operation. None of them reads a device value."""

import math
from typing import Any

import torch

from attnmask._arrays import Array, compiling, is_plain_tensor
from attnmask._backends import kernel_inputs, portable, stacked
from attnmask._backends.on_torch import autograd, banded, graph
from attnmask._backends.switch import chosen
from attnmask._layout.grid import Grid


def _on_cuda(x: Array) -> bool:
    return bool(x.is_cuda)


def _kernels(scores: Array, grid: Grid) -> Any:
    """The Triton engine, if it was asked for and can serve."""
    if not (chosen("kernels") and _on_cuda(scores) and kernel_inputs.can_serve(scores, grid)):
        return None
    from attnmask._backends.on_torch import kernels

    return kernels


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    if is_plain_tensor(scores, out):
        if engine := _kernels(scores, grid):
            return autograd.apply(engine, scores, grid, fill, out)
        if out is scores:
            _, visible = portable.visible_in(scores, grid)
            return out.masked_fill_(~visible, fill)
    return portable.apply(scores, grid, fill, out)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    if not is_plain_tensor(scores, out):
        return portable.softmax(scores, grid, out)
    if engine := _kernels(scores, grid):
        return autograd.softmax(engine, scores, grid, out)
    # torch's softmax makes NaN of a row of -inf, so such a row puts its weight on its first key.
    _, visible = portable.visible_in(scores, grid)
    masked = scores.where(visible, -math.inf)
    empty = masked.detach().amax(-1, keepdim=True) == -math.inf
    masked[..., :1].masked_fill_(empty, 0)
    weights = masked.softmax(-1, dtype=scores.dtype).where(visible, 0)
    weights[..., :1].masked_fill_(empty, 0)
    return portable.deliver(weights, out)


def _by_flex(q: Array, grid: Grid) -> bool:
    asked = chosen("flex") and _on_cuda(q) and q.dtype is not torch.float64
    return asked and not banded.flag(grid)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    plain = is_plain_tensor(q, k, v)
    if (plain or compiling()) and _by_flex(q, grid):
        from attnmask._backends.on_torch import flex_attention

        with banded.no_autocast(q):
            return flex_attention.attention(q, k, v, grid, scale)
    if plain:
        return autograd.Attention.apply(q, k, v, banded, grid, scale)  # type: ignore[no-any-return, no-untyped-call]
    if graph.can_serve(grid):
        return graph.attention(q, k, v, grid, scale)
    with banded.no_autocast(q):
        return stacked.attention(q, k, v, grid, scale)
