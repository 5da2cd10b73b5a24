"""Attention tile by tile, with a running softmax. The gradient computes the scores again."""

from typing import Any

import jax
import jax.numpy as jnp

from attnmask._arrays import Array, wide_dtype
from attnmask._backends import blocks
from attnmask._backends.on_jax import schedule
from attnmask._backends.on_jax.schedule import Data, Shape, Step


def _tiles(shape: Shape, step: Step, q: Array, k: Array, v: Array) -> list[Array]:
    keys = [shape.kv.take(x, step.rows, step.columns) for x in (k, v)]
    return [shape.q.take(q, step.rows, step.bands), *keys]


def _by_tile(axis: schedule.Axis, x: Array, width: int, value: float = 0.0) -> Array:
    """An accumulator with an entry for each tile of `x`."""
    size = (len(x) * axis.tiles, x.shape[1], axis.size, width)
    return jnp.full(size, value, wide_dtype(jnp, x.dtype))


def _shrink(top: Array, new_top: Array) -> Array:
    """What turns exponentials shifted by `top` into ones shifted by `new_top`."""
    return jnp.exp(top - blocks.keep(jnp, new_top != -jnp.inf, new_top))


def _running(last: list[Array], at: Array, top: Array, *sums: Array) -> list[Array]:
    """For each tile, the top score and the sums of its band `at` so far.

    Tiles come band by band, so only the `last` band of the step before can go on in this one.
    """

    def by_band(reduce: Any, x: Array) -> Array:
        if len(at) == 1:
            return x
        first = jnp.searchsorted(at, at, method="compare_all")
        return reduce(x, first, len(at), indices_are_sorted=True)[first]

    goes_on = (at == last[0])[:, None, None, None]
    last_top = blocks.keep(jnp, goes_on, last[1], -jnp.inf)
    new_top = jnp.maximum(last_top, by_band(jax.ops.segment_max, top))
    old, new = _shrink(last_top, new_top), _shrink(top, new_top)
    return [at, new_top] + [
        blocks.keep(jnp, goes_on, before * old) + by_band(jax.ops.segment_sum, x * new)
        for before, x in zip(last[2:], sums, strict=True)
    ]


def forward(
    shape: Shape, scale: float, precision: Any, data: Data, functions: Any, *qkv: Array
) -> Any:
    """The output and the log-sum-exp."""

    def visit(state: Any, step: Step) -> Any:
        output, lse, last = state
        at = step.rows * shape.q.tiles + step.bands
        q, k, v = _tiles(shape, step, *qkv)
        with jax.default_matmul_precision(precision):
            parts = blocks.attend_part(jnp, q, k, v, step.visible, scale)
        _, top, total, mixed = running = _running(last, at, *parts)
        result = blocks.keep(jnp, total != 0, mixed * (1 / total))  # XLA's max may drop a NaN
        return (
            output.at[at].set(result, mode="promise_in_bounds"),
            lse.at[at].set(top + jnp.log(total), mode="promise_in_bounds"),
            [x[-1:] for x in running],
        )

    q, _, v = qkv
    output, lse = _by_tile(shape.q, q, v.shape[3]), _by_tile(shape.q, q, 1, -jnp.inf)
    start = [jnp.zeros(1, jnp.int32), lse[:1], jnp.zeros_like(lse[:1]), output[:1]]
    output, lse, _ = schedule.walk(shape, data, functions, qkv, visit, (output, lse, start))
    return shape.q.join(output.astype(q.dtype)), shape.q.join(lse)[..., 0]


def backward(shape: Shape, scale: float, precision: Any, saved: Any, cotangents: Any) -> Any:
    """The gradients of `forward`'s arguments. `saved` holds those, and its results."""
    (data, functions, *qkv), results = saved
    terms = blocks.row_terms(jnp, *results, *cotangents)
    axes = (shape.q, shape.kv, shape.kv)

    def visit(grads: Any, step: Step) -> Any:
        rows = [shape.q.take(x, step.rows, step.bands) for x in terms]
        q, k, v = _tiles(shape, step, *qkv)
        with jax.default_matmul_precision(precision):
            parts = blocks.attend_backward(jnp, q, k, v, step.visible, scale, rows)
        places = (step.bands, step.columns, step.columns)
        return [
            grad.at[step.rows * axis.tiles + place].add(part)
            for grad, axis, place, part in zip(grads, axes, places, parts, strict=True)
        ]

    zeros = [_by_tile(axis, x, x.shape[3]) for axis, x in zip(axes, qkv, strict=True)]
    grads = schedule.walk(shape, data, functions, qkv, visit, zeros)
    return None, None, *[a.join(g.astype(qkv[0].dtype)) for a, g in zip(axes, grads, strict=True)]
