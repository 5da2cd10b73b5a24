"""Bool and additive masks as new CPU tensors. NumPy draws most, in torch's own memory."""

from typing import Any

import torch

from attnmask._arrays import Array, lasting_tensor
from attnmask._backends.drawing import draw
from attnmask._backends.on_torch.cpu.select import CPU, cached, fill_bits, hidden_cells
from attnmask._backends.on_torch.memory import advised, numpy_view
from attnmask._layout.diagonals import diagonal_line
from attnmask._layout.factors import outline
from attnmask._layout.grid import Grid

_SMALL = 1 << 15  # cells that are negated sooner than drawn
_SIDE = 512  # rows and columns, from which a padded band is worth torch's threads
_FLIPPED = 1 << 24  # up to here, torch's threads gain more than huge pages do


def _upside_down(rows: int, columns: int, low: int, high: int) -> Array:
    """A view of one line: strides cannot be negative, so its rows are in reverse order."""
    line = lasting_tensor(diagonal_line(rows, columns, low, high))
    return line.as_strided((rows, columns), (1, 1))


def build(grid: Grid) -> Array:
    q_len, kv_len, shape = grid.q_len, grid.kv_len, grid.shape
    if grid.diagonals is not None and q_len > 1 and 0 < q_len * kv_len <= _FLIPPED:
        if q_len * kv_len <= _SMALL:
            return cached(hidden_cells, q_len, kv_len, *grid.diagonals).logical_not()
        return _upside_down(q_len, kv_len, *grid.diagonals).flip(0).contiguous()
    out = advised(torch.empty(*shape, dtype=torch.bool, device=CPU.device))
    shared = min(q_len, kv_len) >= _SIDE and grid.on_host
    form = outline(grid, CPU) if shared else None
    if form is None or form.keys is None:
        draw(numpy_view(out, shape, bool), grid, CPU)
        return out
    # Padding in a band: torch copies the keys and cuts the corners on all of its threads.
    stack = out.view(-1, q_len, kv_len).copy_(torch.from_numpy(form.keys.copy()))
    if form.high is not None:
        stack.tril_(form.high)
    if form.low is not None:
        stack.triu_(form.low)
    return out


def bias(grid: Grid, dtype: Any, fill: float) -> Array:
    bits, shape = cached(fill_bits, dtype, fill.hex()), grid.shape
    out = advised(torch.empty(*shape, dtype=dtype, device=CPU.device))
    draw(numpy_view(out, shape, bits.dtype), grid, CPU, bits)
    return out
