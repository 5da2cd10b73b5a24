"""Build, apply and softmax for plain CPU tensors, on torch's own threads."""

import math
from typing import Any

import numpy as np
import torch

from attnmask._arrays import Array, target_of, wide_dtype
from attnmask._backends import portable
from attnmask._backends.on_torch.memory import empty
from attnmask._backends.walk import Block, Brush, cut, draw, paint, transform_rows
from attnmask._layout.cache import CACHE
from attnmask._layout.grid import Grid
from attnmask._layout.plan import plans
from attnmask._layout.stencil import Stencils, diagonal_stencil
from attnmask._layout.vectors import is_host

_SMALL = 1 << 15  # cells that one masked_fill covers sooner than a plan does
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def can_read(grid: Grid) -> bool:
    """Whether all of a mask's data is in host memory."""
    return all(map(is_host, grid.values))


def _tensor(array: np.ndarray) -> Array:
    """A tensor that may be cached: autograd refuses to save one made in inference mode."""
    with torch.inference_mode(False):
        return torch.from_numpy(array)


def _small_stencil(grid: Grid, low: int, high: int) -> Array:
    key = ("torch", grid.q_len, grid.kv_len, low, high)
    hidden = CACHE.get(key)
    if hidden is None:
        array = diagonal_stencil(grid.q_len, grid.kv_len, low, high)
        hidden = CACHE.keep(key, _tensor(array), array.nbytes)
    return hidden


def build(grid: Grid, like: Array) -> Array:
    size = (grid.q_len, grid.kv_len)
    if grid.diagonals is not None and 0 < size[0] * size[1] <= _SMALL:
        return ~_small_stencil(grid, *grid.diagonals)
    out = empty(like, size if grid.batch is None else (grid.batch, 1, *size))
    draw(np.from_dlpack(out), grid, target_of(like))  # .numpy() would forbid resizing
    return out


class _Brush(Brush):
    """Selects with an integer clamp, which is exact to the bit and, unlike `where`, vectorised."""

    def blank(self, part: Array, block: Block, columns: slice) -> None:
        if part.numel() < 4096:
            part.masked_fill_(torch.from_numpy(self.hidden(block, columns, part.ndim)), self.fill)
            return
        bits = part.view(_BITS[part.element_size()])
        bits.clamp_(*self._bounds(part, block, columns))

    def _bounds(self, part: Array, block: Block, columns: slice) -> Any:
        """Bounds that meet at the fill's bits in hidden cells, and are wide open elsewhere."""
        key = self.stencils.key(block.plan, block.band.rows, columns)
        lead = (block.lead[0].start, block.lead[0].stop) if self.stencils.batched else None
        key = key and (key, lead, part.ndim, part.dtype, self.fill.hex())
        bounds = CACHE.get(key)
        if bounds is None:
            hidden = self.hidden(block, columns, part.ndim)
            fill = part.new_full((), self.fill).view(_BITS[part.element_size()]).numpy()
            ends = np.iinfo(fill.dtype)
            bounds = [_tensor(np.where(hidden, fill, end)) for end in (ends.min, ends.max)]
            CACHE.keep(key, bounds, 2 * bounds[0].nbytes)
        return bounds


def apply_small(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    """Small inputs and decode steps, in ordinary operations that autograd follows; else None."""
    if grid.diagonals is None:
        return None
    low, high = grid.diagonals
    if grid.q_len == 1:
        if out is None:
            out = scores.clone()
        if low > 0:
            out[..., :low].fill_(fill)
        if high + 1 < grid.kv_len:
            out[..., max(high + 1, 0) :].fill_(fill)
        return out
    if not 0 < scores.numel() <= _SMALL:
        return None
    hidden = _small_stencil(grid, low, high)
    return scores.masked_fill(hidden, fill) if out is None else out.masked_fill_(hidden, fill)


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    if out is None:
        out = empty(scores, scores.shape)
    if scores.numel():
        lead = scores.shape[:-2]
        count = math.prod(lead)
        blocks = cut(plans(grid, 256 if count < 4 else 128, count), lead, None)
        paint(out, scores, blocks, _Brush(Stencils(grid, target_of(scores)), fill))
    return out


def _by_rows(out: Array, x: Array, grid: Grid, transform: Any) -> Array:
    if out is None:
        out = empty(x, x.shape)
    lead, dtype = x.shape[:-2], wide_dtype(torch, x.dtype)
    blocks = cut(plans(grid, 128, 4 * math.prod(lead)), lead, torch.get_num_threads() << 19)
    transform_rows(out, x, blocks, lambda shape: x.new_empty(shape, dtype=dtype), transform)
    return out


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    stencils = Stencils(grid, target_of(scores))
    hide, clear = _Brush(stencils, -math.inf), _Brush(stencils, 0.0)

    def normalize(packed: Array, block: Block) -> None:
        hide.blank_packed(packed, block)
        weights = torch.softmax(packed, -1)
        if math.isnan(weights[..., 0].sum()):  # torch gives NaN for a row of -inf too
            weights[packed.amax(-1) == -math.inf] = 0
            clear.blank_packed(weights, block)
        packed.set_(weights)

    return _by_rows(out, scores, grid, normalize)


def softmax_backward(grad: Array, weights: Array, grid: Grid) -> Array:
    clear = _Brush(Stencils(grid, target_of(grad)), 0.0)

    def pull_back(packed: Array, block: Block) -> None:
        own = portable.gather(torch, weights[(*block.lead, block.band.rows)], block.band.live, -1)
        clear.blank_packed(packed, block)
        packed *= own
        packed.addcmul_(own, packed.sum(-1, keepdim=True), value=-1)
        clear.blank_packed(packed, block)

    return _by_rows(None, grad, grid, pull_back)
