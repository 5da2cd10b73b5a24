"""Attention through compiled FlexAttention, which also skips tiles by data on the device."""

import functools
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.nn.functional import pad

from attnmask._arrays import Array, compiling
from attnmask._backends.on_torch.flex import block_mask
from attnmask._layout.grid import Grid

_NARROWEST = 16  # that its kernels take


def attend(q: Array, k: Array, v: Array, blocks: Any, scale: float) -> tuple[Array, Array]:
    """Zeroes unseen keys and idle queries first, in a reduction that the compiler can fuse."""
    batch, rows, columns = (
        torch.arange(size, device=q.device)
        for size in (blocks.kv_num_blocks.shape[0], q.shape[2], k.shape[2])
    )
    visible = blocks.mask_mod(batch[:, None, None], 0, rows[:, None], columns)
    visible = visible.expand(batch.shape[0], q.shape[2], k.shape[2])
    asking, seen = visible.any(2)[:, None, :, None], visible.any(1)[:, None, :, None]
    inputs = [
        pad(x.where(kept, 0), (0, max(_NARROWEST - x.shape[3], 0)))
        for x, kept in ((q, asking), (k, seen), (v, seen))
    ]
    output, extra = flex_attention(  # type: ignore[call-overload]
        *inputs, block_mask=blocks, scale=scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    return output[..., : v.shape[3]].where(asking, 0), extra.lse.where(asking[..., 0], -torch.inf)


@functools.cache
def _compiled() -> Any:
    return torch.compile(attend)


def attention(q: Array, k: Array, v: Array, grid: Grid, scale: float) -> tuple[Array, Array]:
    blocks = block_mask(grid, q.device)
    return (attend if compiling() else _compiled())(q, k, v, blocks, scale)
