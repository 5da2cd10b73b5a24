"""Softmax and attention over one rectangle of cells, in the array API alone.

Hidden values are replaced, never multiplied by 0, so a NaN among them reaches no result and no
gradient. Attention takes `(batch, heads, tokens, width)` arrays and `(batch, rows, columns)` cells.
"""

import math
from typing import Any

from attnmask._arrays import Array, constant, wide_dtype


def keep(xp: Any, visible: Array, x: Array, otherwise: float = 0.0) -> Array:
    """`x` where `visible`, and a number elsewhere."""
    return xp.where(visible, x, otherwise)


def widened(xp: Any, x: Array) -> Array:
    """`x` in the dtype that it accumulates in."""
    return xp.astype(x, wide_dtype(xp, x.dtype), copy=False)


def exponentials(xp: Any, scores: Array, axis: int = -1) -> tuple[Array, Array, Array]:
    """Shifted exponentials, their row sums (1 for a row of -inf), and the log-sum-exp."""
    top = constant(xp.max(scores, axis=axis, keepdims=True))
    weights = xp.exp(scores - keep(xp, top != -math.inf, top))
    total = xp.sum(weights, axis=axis, keepdims=True)
    total = keep(xp, total != 0, total, 1.0)  # not by `top`: XLA's max of a row of NaN may be -inf
    return weights, total, xp.squeeze(top + xp.log(total), axis=axis)


def softmax(xp: Any, scores: Array, visible: Array) -> Array:
    """Softmax over the visible cells of each row."""
    weights, total, _ = exponentials(xp, keep(xp, visible, widened(xp, scores), -math.inf))
    return xp.astype(keep(xp, visible, weights / total), scores.dtype, copy=False)


def _grouped(xp: Any, x: Array, kv_heads: int) -> Array:
    """Fold the query heads that share a key head into its rows, so that keys are not repeated."""
    batch, heads, rows, width = x.shape
    return xp.reshape(x, (batch, kv_heads, heads // kv_heads * rows, width))


def _ungrouped(xp: Any, x: Array, like: Array) -> Array:
    return xp.reshape(x, (*like.shape[:3], x.shape[-1]))


def _prepare(xp: Any, q: Array, k: Array, v: Array, visible: Array, scale: float) -> list[Array]:
    """Widened inputs with unseen keys and idle queries zeroed, and their masked scores."""
    asking = xp.any(visible, axis=2)[:, None, :, None]
    seen = xp.any(visible, axis=1)[:, None, :, None]
    q = keep(xp, asking, widened(xp, q)) * scale
    k, v = keep(xp, seen, widened(xp, k)), keep(xp, seen, widened(xp, v))
    scores = _ungrouped(xp, _grouped(xp, q, k.shape[1]) @ k.mT, q)
    return [q, k, v, keep(xp, visible[:, None, :, :], scores, -math.inf), asking]


def attend(
    xp: Any, q: Array, k: Array, v: Array, visible: Array, scale: float
) -> tuple[Array, Array]:
    """The output and the log-sum-exp, both at least float32."""
    q, k, v, scores, asking = _prepare(xp, q, k, v, visible, scale)
    weights, total, lse = exponentials(xp, scores)
    output = _ungrouped(xp, _grouped(xp, weights, k.shape[1]) @ v, q) / total
    return keep(xp, asking, output), lse


def attend_part(xp: Any, q: Array, k: Array, v: Array, visible: Array, scale: float) -> list[Array]:
    """For a running softmax: each row's top score, and its sums of weights and weighted values."""
    q, k, v, scores, _ = _prepare(xp, q, k, v, visible, scale)
    top = xp.max(scores, axis=-1, keepdims=True)
    weights = xp.exp(scores - keep(xp, top != -math.inf, top))
    mixed = _ungrouped(xp, _grouped(xp, weights, k.shape[1]) @ v, q)
    return [top, xp.sum(weights, axis=-1, keepdims=True), mixed]


def row_terms(xp: Any, output: Array, lse: Array, d_output: Array, d_lse: Array) -> list[Array]:
    """What `attend_backward` needs of each row: `d_output`, a finite `lse`, and its `pull`."""
    filled = lse != -math.inf
    d_output = keep(xp, filled[..., None], widened(xp, d_output))
    pull = xp.sum(d_output * widened(xp, output), axis=-1)
    return [
        d_output,
        keep(xp, filled, lse),
        pull if d_lse is None else pull - keep(xp, filled, d_lse),
    ]


def attend_backward(
    xp: Any, q: Array, k: Array, v: Array, visible: Array, scale: float, rows: list[Array]
) -> tuple[Array, Array, Array]:
    """This rectangle's share of the gradients of q, k and v. `rows` comes from `row_terms`."""
    q, k, v, scores, _ = _prepare(xp, q, k, v, visible, scale)
    (d_output, lse, pull), heads, cells = rows, k.shape[1], visible[:, None, :, :]
    d_output = _grouped(xp, d_output, heads)
    weights = keep(xp, cells, xp.exp(scores - lse[..., None]))
    d_scores = weights * (_ungrouped(xp, d_output @ v.mT, q) - pull[..., None])
    d_scores = _grouped(xp, keep(xp, cells, d_scores), heads)
    return (
        _ungrouped(xp, d_scores @ k, q) * scale,
        d_scores.mT @ _grouped(xp, q, heads),
        _grouped(xp, weights, heads).mT @ d_output,
    )
