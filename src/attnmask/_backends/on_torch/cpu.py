"""Build, apply and softmax for plain CPU tensors, on torch's own threads.

Mixed ranges are selected with an integer clamp whose bounds meet at the fill's bits in hidden cells
and are wide open elsewhere. That is exact to the bit and, unlike `where`, vectorised.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array, Target, lasting_tensor, namespace_named, wide_dtype
from attnmask._backends import portable
from attnmask._backends.on_torch.memory import advised, empty
from attnmask._backends.walk import (
    Block,
    aligned_stencil,
    cut,
    draw,
    fit,
    live_rows,
    paint,
    places,
    unplanned,
)
from attnmask._layout.cache import CACHE
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Diagonals, Stencils, clipped, diagonal_line, diagonal_stencil
from attnmask._layout.strokes import COPY, FILL, strokes
from attnmask._layout.vectors import is_host

_SMALL = 1 << 15  # cells that one masked_fill covers sooner than a plan does
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = Target("torch", namespace_named("torch"), "cpu")


def can_read(grid: Grid) -> bool:
    """Whether all of a mask's data is in host memory."""
    return all(map(is_host, grid.values))


def _cached(make: Callable[..., Array], *arguments: Any) -> Array:
    key = (make, arguments)
    result = CACHE.get(key)
    if result is None:
        result = make(*arguments)
        CACHE.keep(key, result, result.untyped_storage().nbytes())
    return result


def _hidden(*area: int) -> Array:
    return lasting_tensor(diagonal_stencil(*area))


def _upside_down(rows: int, columns: int, low: int, high: int) -> Array:
    """A view of one line: strides cannot be negative, so its rows are in reverse order."""
    return lasting_tensor(diagonal_line(rows, columns, low, high)).as_strided(
        (rows, columns), (1, 1)
    )


def build(grid: Grid) -> Array:
    q_len, kv_len, diagonals = grid.q_len, grid.kv_len, grid.diagonals
    if diagonals is not None and 0 < q_len * kv_len <= _SMALL:
        return _cached(_hidden, q_len, kv_len, *diagonals).logical_not()
    if diagonals is not None and 0 < q_len * kv_len <= 1 << 24:
        return _cached(_upside_down, q_len, kv_len, *diagonals).flip(0).contiguous()
    shape = (q_len, kv_len) if grid.batch is None else (grid.batch, 1, q_len, kv_len)
    out = advised(torch.empty(shape, dtype=torch.bool, device="cpu"))
    draw(np.from_dlpack(out), grid, CPU)  # .numpy() would forbid resizing
    return out


def _bounds(hidden: np.ndarray, dtype: Any, fill: str) -> Array:
    """Lower and upper bounds, stacked on a new first axis. `fill` is hex: -0.0 == 0.0."""
    value = torch.full((), float.fromhex(fill), dtype=dtype, device="cpu")
    bits = value.view(_BITS[dtype.itemsize]).numpy()
    ends = np.iinfo(bits.dtype)
    ends = np.array([ends.min, ends.max], bits.dtype).reshape(2, *[1] * hidden.ndim)
    return lasting_tensor(ends ^ ((ends ^ bits) * hidden))


def _diagonal_bounds(area: Diagonals, dtype: Any, fill: str) -> Array:
    return _bounds(diagonal_stencil(*area), dtype, fill)


class _Brush:
    """Writes one number into the hidden cells of blocks."""

    def __init__(self, stencils: Stencils, fill: float) -> None:
        self.stencils, self.fill = stencils, fill

    def blank(self, part: Array, block: Block, columns: slice) -> None:
        where, ndim = (block.plan, block.band.rows, columns), part.ndim
        if part.numel() < 8192:
            hidden = fit(self.stencils.hidden(*where), block, ndim)
            part.masked_fill_(torch.from_numpy(hidden), self.fill)
            return
        low, high = self.stencils.converted(*where, _bounds, part.dtype, self.fill.hex()).unbind()
        if len(low) > 1 or ndim == 2:
            low, high = fit(low, block, ndim), fit(high, block, ndim)
        part.view(low.dtype).clamp_(low, high)

    def blank_packed(self, packed: Array, block: Block) -> None:
        for columns, place in block.band.mixed:
            self.blank(packed[..., place], block, columns)


def apply_small(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    """Small inputs and decode steps, in ordinary operations that autograd follows; else None."""
    q_len, kv_len, diagonals, size = grid.q_len, grid.kv_len, grid.diagonals, scores.numel()
    if q_len == 1 and diagonals and size > 2048:
        low, high = diagonals
        if out is None:
            out = scores.clone()
        if low > 0:
            out[..., :low].fill_(fill)
        if high + 1 < kv_len:
            out[..., high + 1 if high >= 0 else 0 :].fill_(fill)
        return out
    if not 0 < size <= _SMALL:
        return None
    if diagonals:
        hidden = _cached(_hidden, q_len, kv_len, *diagonals)
    else:
        hidden = torch.from_numpy(aligned_stencil(grid, CPU, scores.ndim))
    return scores.masked_fill(hidden, fill) if out is None else out.masked_fill_(hidden, fill)


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    diagonals = grid.diagonals
    if diagonals and not scores.is_contiguous() and scores.mT.is_contiguous() and out is None:
        out = empty(scores, scores.mT.shape)
        _apply_strokes(out, scores.mT, -diagonals[1], -diagonals[0], fill)
        return out.transpose_(-1, -2)
    if out is None:
        out = empty(scores, scores.shape)
    if not scores.numel():
        return out
    short = grid.kv_len <= 256 and unplanned(grid, scores.numel())
    if diagonals and not short and scores.is_contiguous() and out.is_contiguous():
        _apply_strokes(out, scores, *diagonals, fill)
        return out
    if unplanned(grid, scores.numel()):
        return _select(out, scores, aligned_stencil(grid, CPU, scores.ndim), fill)
    lead = scores.shape[:-2]
    count = math.prod(lead)
    blocks = cut(plans(grid, 256 if count < 4 else 128, count), lead, None)
    paint(out, scores, blocks, fill, _Brush(Stencils(grid, CPU), fill).blank)
    return out


def _select(out: Array, scores: Array, hidden: np.ndarray, fill: float) -> Array:
    """Mask every cell in one go. Making bounds pays only where several matrices share them."""
    if scores.numel() < 6 * hidden.size:
        return torch.where(
            torch.from_numpy(hidden), scores.new_full((), fill), scores.detach(), out=out
        )
    low, high = _bounds(hidden, scores.dtype, fill.hex()).unbind()
    torch.clamp(scores.view(low.dtype), low, high, out=out.view(low.dtype))
    return out


def _apply_strokes(out: Array, scores: Array, low: int, high: int, fill: float) -> None:
    (q_len, kv_len), dtype = out.shape[-2:], out.dtype
    cells, source, target = q_len * kv_len, scores.storage_offset(), out.storage_offset()
    count = out.numel() // cells
    heights = (256,) if count * cells < 1 << 22 else (256, 64)
    copy = scores is not out
    if copy and count * cells < 1 << 22:  # in cache, one whole copy beats several partial ones
        out.copy_(scores)
        copy = False
    for action, offset, shape, steps, stencil in strokes(
        clipped(q_len, kv_len, low, high), heights, copy
    ):
        view = ((count, *shape), (cells, *steps))
        part = out.as_strided(*view, target + offset)
        if action == COPY:
            part.copy_(scores.as_strided(*view, source + offset))
        elif action == FILL:
            part.fill_(fill)
        else:
            bounds = _cached(_diagonal_bounds, stencil, dtype, fill.hex())
            part.view(bounds.dtype).clamp_(*bounds.unbind())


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
        weights = _masked(scores, grid, -math.inf, None).contiguous()
        torch.softmax(weights, -1, out=weights)
        if math.isnan(weights.select(-1, 0).sum()):  # torch gives NaN for a row of -inf too
            empty_rows = _masked(scores, grid, -math.inf, None).amax(-1) == -math.inf
            weights[empty_rows] = 0
            _masked(weights, grid, 0.0, weights)
        return portable.deliver(weights, out)
    stencils = Stencils(grid, CPU)
    hide, clear = _Brush(stencils, -math.inf), _Brush(stencils, 0.0)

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
        grad = torch._softmax_backward_data(_masked(grad, grid, 0.0, None), weights, -1, grad.dtype)
        return _masked(grad, grid, 0.0, grad)
    clear = _Brush(Stencils(grid, CPU), 0.0)

    def pull_back(packed: Array, block: Block) -> None:
        own = portable.gather(torch, weights[(*block.lead, block.band.rows)], block.band.live, -1)
        clear.blank_packed(packed, block)
        packed *= own
        packed.addcmul_(own, packed.sum(-1, keepdim=True), value=-1)
        clear.blank_packed(packed, block)

    return _by_rows(None, grad, grid, pull_back)
