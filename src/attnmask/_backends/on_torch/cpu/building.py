"""Bool and additive masks as new CPU tensors. NumPy draws them, in torch's own memory."""

from typing import Any

import torch

from attnmask._arrays import Array
from attnmask._backends.drawing import draw
from attnmask._backends.on_torch.cpu.select import CPU, cached, fill_bits, hidden_cells
from attnmask._backends.on_torch.memory import advised, numpy_view
from attnmask._layout.grid import Grid

_SMALL = 1 << 15  # cells that are negated sooner than drawn


def build(grid: Grid) -> Array:
    if grid.diagonals is not None and grid.q_len > 1 and 0 < grid.q_len * grid.kv_len <= _SMALL:
        return cached(hidden_cells, grid.q_len, grid.kv_len, *grid.diagonals).logical_not()
    shape = grid.shape
    out = advised(torch.empty(*shape, dtype=torch.bool, device=CPU.device))
    draw(numpy_view(out, shape, bool), grid, CPU)
    return out


def bias(grid: Grid, dtype: Any, fill: float) -> Array:
    bits, shape = cached(fill_bits, dtype, fill.hex()), grid.shape
    out = advised(torch.empty(*shape, dtype=dtype, device=CPU.device))
    draw(numpy_view(out, shape, bits.dtype), grid, CPU, bits)
    return out
