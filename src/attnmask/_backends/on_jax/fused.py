"""Softmax and attention over all cells, in the form that XLA runs fastest on one CPU.

There it makes one kernel of a softmax and the product after it, but only if nothing in between
selects. So these forms let a NaN spread, look for one in the result, and only then take more care.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnmask._arrays import Array
from attnmask._backends import blocks
from attnmask._backends.on_jax.sharding import greatest

_FUSED_ROWS = 4096  # XLA makes that kernel of no fewer rows, and selecting is then free
_SMALL = 1 << 15  # values that take less time to clean than a branch takes


@jax.custom_jvp
def _weights(scores: Array, visible: Array) -> tuple[Array, Array]:
    """The softmax and the log-sum-exp. A row with a visible NaN is NaN in its hidden cells too."""
    limits, scores = np.finfo(scores.dtype), blocks.keep(jnp, visible, scores, -jnp.inf)
    top = jnp.max(scores, axis=-1, initial=limits.min)
    weights = jnp.exp(scores - top[..., None])
    total = jnp.sum(weights, axis=-1)  # 0 for an empty row, and otherwise at least 1
    return weights / (total + limits.tiny)[..., None], top + jnp.log(total)


@_weights.defjvp
def _(inputs: Any, tangents: Any) -> Any:
    (weights, lse), visible = _weights(*inputs), inputs[1]
    d_scores = blocks.keep(jnp, visible, tangents[0])
    d_lse = jnp.sum(weights * d_scores, axis=-1)
    d_weights = blocks.keep(jnp, visible, weights * (d_scores - d_lse[..., None]))
    return (weights, lse), (d_weights, d_lse)


def is_spoiled(sample: Array) -> Array:
    """Whether `sample` may hold a NaN or an infinity. A sum is the quickest way to look."""
    return greatest(~jnp.isfinite(jnp.sum(blocks.widened(jnp, sample))))


def _differentiated_as(careful: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """`function(visible, *arrays)`, or under differentiation `careful`, which is equal to it."""
    result = jax.custom_jvp(function)
    result.defjvp(lambda x, dx: jax.jvp(functools.partial(careful, x[0]), x[1:], dx[1:]))
    return result


def softmax(scores: Array, visible: Array) -> Array:
    """As `blocks.softmax`."""

    def plain(visible: Array, scores: Array) -> Array:
        return _weights(blocks.widened(jnp, scores), visible)[0].astype(scores.dtype)

    def careful(visible: Array, scores: Array) -> Array:
        return blocks.keep(jnp, visible, plain(visible, scores))

    def quick(visible: Array, scores: Array) -> Array:
        weights = plain(visible, scores)
        spoiled = is_spoiled(weights[..., 0])
        return jax.lax.cond(spoiled, lambda: blocks.keep(jnp, visible, weights), lambda: weights)

    few = scores.size < _FUSED_ROWS * scores.shape[-1]
    return (careful if few else _differentiated_as(careful, quick))(visible, scores)


def unguarded(visible: Array, *qkv: Array, scale: float, precision: Any) -> tuple[Array, Array]:
    """As `blocks.attend`, but a hidden value that is not finite spoils every row, the first too."""
    rows, (batch, heads, keys, _) = qkv[0].shape[:3], qkv[1].shape
    # XLA would drop an axis of size 1, and then copy the keys to transpose them.
    q, k, v = (x.reshape(batch * heads, -1, x.shape[3]) for x in qkv)
    visible = jnp.broadcast_to(visible[:, None], (*rows, keys)).reshape(len(q), -1, keys)
    v = blocks.widened(jnp, v)
    scores = jnp.einsum("hqw,hkw->hqk", q, k, precision=precision, preferred_element_type=v.dtype)
    weights, lse = _weights(scores * scale, visible)
    return jnp.matmul(weights, v, precision=precision).reshape(*rows, -1), lse.reshape(rows)


def attention(visible: Array, *qkv: Array, scale: float, precision: Any) -> Any:
    """As `blocks.attend`."""
    attend = functools.partial(unguarded, scale=scale, precision=precision)

    def careful(visible: Array, *qkv: Array) -> tuple[Array, Array]:
        asking, seen = (visible.any(axis)[:, None, :, None] for axis in (2, 1))
        output, lse = attend(visible, *map(jnp.where, (asking, seen, seen), qkv, (0, 0, 0)))
        return blocks.keep(jnp, asking, output), lse

    def quick(visible: Array, *qkv: Array) -> tuple[Array, Array]:
        output, lse = attend(visible, *qkv)
        spoiled = is_spoiled(output[:, :, 0])
        return jax.lax.cond(spoiled, lambda: careful(visible, *qkv)[0], lambda: output), lse

    small = qkv[2].size <= _SMALL
    return (careful if small else _differentiated_as(careful, quick))(visible, *qkv)
