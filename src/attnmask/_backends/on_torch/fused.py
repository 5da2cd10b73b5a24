"""torch's fused CUDA attention kernels, called directly: SDPA itself keeps back the log-sum-exp.

Flash attention takes half precision and no bias. The memory-efficient kernel takes the rest.
"""

import math
from typing import Any

import torch
from torch.nn.functional import pad

from attnmask._arrays import Array

_aten = torch.ops.aten
_ALIGN = 8  # elements: every row of every input must start at a multiple of 16 bytes


def has_kernels(device: torch.device) -> bool:
    """Whether both kernels run on a device. The meta device follows CUDA, to show what it does."""
    if device.type != "cuda":
        return device.type == "meta"
    built = torch.version.cuda is not None and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def bias_from(hidden: Array, q: Array, k: Array) -> Array:
    """`(batch, rows, columns)` hidden cells as a bias with aligned rows, shared by the heads."""
    columns = k.shape[2]
    bias = q.new_zeros((*hidden.shape[:2], _round_up(columns, 2 * _ALIGN)))[..., :columns]
    return bias.masked_fill_(hidden, -math.inf)[:, None].expand(*q.shape[:3], columns)


def _aligned(x: Array, width: int) -> Array:
    """`x`, with zeros appended to its rows up to `width`, and copied only if it has to be."""
    if x.shape[3] < width:
        x = pad(x, (0, width - x.shape[3]))
    if x.stride(3) != 1 or any(n % _ALIGN for n in (x.storage_offset(), *x.stride()[:3])):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _prepare(q: Array, k: Array, v: Array, bias: Array, v_width: int) -> tuple[bool, list[Array]]:
    """Whether flash attention can serve, and q, k and v as the chosen kernel needs them."""
    width, v_width = _round_up(q.shape[3], _ALIGN), _round_up(v_width, _ALIGN)
    flash = bias is None and q.element_size() == 2 and max(width, v_width) <= 256
    if flash:
        width = v_width = max(width, v_width)
    elif (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    return flash, [_aligned(q, width), _aligned(k, width), _aligned(v, v_width)]


def forward(
    q: Array, k: Array, v: Array, bias: Array, causal: bool, scale: float
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. No row may be empty, and `causal` needs a square."""
    flash, inputs = _prepare(q, k, v, bias, v.shape[3])
    if flash:
        results = _aten._scaled_dot_product_flash_attention(*inputs, 0.0, causal, scale=scale)
    else:
        results = _aten._scaled_dot_product_efficient_attention(
            *inputs, bias, True, 0.0, causal, scale=scale
        )
    return results[0][..., : v.shape[3]], results[1][..., : q.shape[2]]


def backward(
    q: Array, k: Array, v: Array, rows: list[Any], bias: Array, causal: bool, scale: float
) -> list[Array]:
    """The gradients of q, k and v. `rows` is the output, a finite lse, and their gradients."""
    output, lse, d_output, d_lse = rows
    if d_lse is not None:
        # The kernels take sum(output * d_output) off the gradient of each weight, and the lse's
        # gradient has to be added to it. One more column, in which v is 0, carries it in.
        output = torch.cat([output, -d_lse[..., None].to(q.dtype)], -1)
        d_output = pad(d_output, (0, 1), value=1)
    flash, inputs = _prepare(q, k, v, bias, output.shape[3])
    # Both kernels assume that these two lie in memory token by token.
    output, d_output = (
        _aligned(_aligned(x, inputs[2].shape[3]).transpose(1, 2).contiguous(), 0).transpose(1, 2)
        for x in (output, d_output)
    )
    seed = q.new_empty(2, dtype=torch.uint64)  # unused without dropout
    if flash:
        rest = (lse.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, causal, seed, seed)
        grads = _aten._scaled_dot_product_flash_attention_backward(
            d_output, *inputs, output, *rest, scale=scale
        )
    else:
        padded = lse.new_full((*q.shape[:2], _round_up(q.shape[2], 32)), math.inf)
        padded[..., : q.shape[2]] = lse
        others = (padded, seed, seed, 0.0, [True, True, True, False], causal)
        grads = _aten._scaled_dot_product_efficient_attention_backward(
            d_output, *inputs, bias, output, *others, scale=scale
        )
    grads = [grad[..., : x.shape[3]] for grad, x in zip(grads, (q, k, v), strict=False)]
    if grads[1].shape[1] != k.shape[1]:
        grads[1:] = [grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in grads[1:]]
    return list(grads)
