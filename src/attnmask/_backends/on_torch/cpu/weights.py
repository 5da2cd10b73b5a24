"""Softmax and its gradient for CPU tensors."""

import math
from collections.abc import Callable

import torch

from attnmask._arrays import Array, wide_dtype
from attnmask._backends import portable
from attnmask._backends.on_torch.cpu.masking import apply, apply_small
from attnmask._backends.on_torch.cpu.select import CPU, Brush
from attnmask._backends.on_torch.memory import empty
from attnmask._backends.walk import (
    Block,
    cut,
    live_rows,
    places,
    unplanned,
)
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Stencils


def _by_rows(out: Array, x: Array, grid: Grid, transform: Callable[[Array, Block], None]) -> Array:
    """Run `transform` in place on a packed copy of each block's live cells; the rest become 0."""
    if out is None:
        out = empty(x, x.shape)
    lead, scratch = x.shape[:-2], x.new_empty(0, dtype=wide_dtype(torch, x.dtype))
    blocks = cut(plans(grid, 128, 4 * math.prod(lead)), lead, torch.get_num_threads() << 19)
    for block, source, target in live_rows(out, x, blocks):
        if not scratch.numel():  # room for the widest block, so that it is allocated once
            scratch.resize_(source.numel())
        packed, spans = (
            scratch.resize_(*source.shape[:-1], block.band.width),
            list(places(block.band)),
        )
        for columns, place in spans:
            packed[..., place] = source[..., columns]
        transform(packed, block)
        for columns, place in spans:
            target[..., columns] = packed[..., place]
    return out


def _whole_rows(scores: Array, grid: Grid) -> bool:
    """Whether bands would skip too little to pay for packing them."""
    return grid.kv_len <= 384 or unplanned(grid, scores.numel())


def _masked(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    result = apply_small(scores, grid, fill, out)
    return apply(scores, grid, fill, out) if result is None else result


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    if _whole_rows(scores, grid):
        weights = _masked(scores, grid, -math.inf, None)
        # In place is slower for short rows, and pays only where a new buffer means page faults.
        reuse = weights.nbytes >= 1 << 25 and weights.is_contiguous()
        weights = torch.softmax(weights, -1, out=weights if reuse else None)
        if math.isnan(weights.select(-1, 0).sum()):  # torch gives NaN for a row of -inf too
            empty_rows = _masked(scores, grid, -math.inf, None).amax(-1) == -math.inf
            weights[empty_rows] = 0
            _masked(weights, grid, 0.0, weights)
        return portable.deliver(weights, out)
    stencils = Stencils(grid, CPU)
    hide, clear = Brush(stencils, -math.inf), Brush(stencils, 0.0)

    def normalize(packed: Array, block: Block) -> None:
        hide.blank_packed(packed, block)
        torch.softmax(packed, -1, out=packed)
        if math.isnan(packed[..., 0].sum()):  # torch gives NaN for a row of -inf too
            own = portable.gather(
                torch, scores[(*block.lead, block.band.rows)], block.band.live, -1
            )
            own = own.to(packed.dtype, copy=True)
            hide.blank_packed(own, block)
            packed[own.amax(-1) == -math.inf] = 0
            clear.blank_packed(packed, block)

    return _by_rows(out, scores, grid, normalize)


def softmax_backward(grad: Array, weights: Array, grid: Grid) -> Array:
    if _whole_rows(grad, grid):
        result = torch._softmax_backward_data(grad, weights, -1, grad.dtype)
        if math.isfinite(result.select(-1, 0).sum()):  # then hidden weights have zeroed their cells
            return result
        grad = torch._softmax_backward_data(_masked(grad, grid, 0.0, None), weights, -1, grad.dtype)
        return _masked(grad, grid, 0.0, grad)
    clear = Brush(Stencils(grid, CPU), 0.0)

    def pull_back(packed: Array, block: Block) -> None:
        own = portable.gather(torch, weights[(*block.lead, block.band.rows)], block.band.live, -1)
        clear.blank_packed(packed, block)
        packed *= own
        packed.addcmul_(own, packed.sum(-1, keepdim=True), value=-1)
        clear.blank_packed(packed, block)

    return _by_rows(None, grad, grid, pull_back)
