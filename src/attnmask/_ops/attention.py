"""Masked attention, and joining its results over separate sets of keys."""

import math
from collections.abc import Sequence
from typing import Any

from attnmask._arrays import Array, entered, is_tracer, library_of, namespace_named, target_of
from attnmask._backends import backend_for, portable
from attnmask._layout.grid import Grid
from attnmask._masks.mask import Mask, unpack
from attnmask._ops.inputs import check_batch, floats, same_place


def attention(
    q: Any, k: Any, v: Any, mask: Mask, *, scale: float | None = None, return_lse: bool = False
) -> Any:
    """`softmax(q @ k.mT * scale) @ v` over the visible cells, at a cost that follows their number.

    >>> q = k = np.zeros((1, 3, 1))
    >>> am.attention(q, k, np.array([[[1.0], [2.0], [4.0]]]), am.sliding_window(2)).ravel()
    array([1. , 1.5, 3. ])

    Inputs are `(..., heads, tokens, width)` on every backend. `k` and `v` may have fewer heads than
    `q` (grouped queries), and `v` another width. `scale` defaults to `1 / sqrt(width)`. A row with
    no visible key gives zeros. With `return_lse` the result is `(output, lse)`, where the natural
    log-sum-exp is `(..., heads, tokens)`, at least float32, and -inf on an empty row.
    """
    if library_of(q) == "cupy":
        with entered(target_of(q)):
            return _attention(q, k, v, mask, scale, return_lse)
    return _attention(q, k, v, mask, scale, return_lse)


def _attention(q: Any, k: Any, v: Any, mask: Mask, scale: float | None, return_lse: bool) -> Any:
    parts = unpack(mask)
    (q, library), (k, _), (v, _) = floats("q", q), floats("k", k), floats("v", v)
    same_place("k", k, "q", q)
    same_place("v", v, "q", q)
    shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    _check_shapes(shape, k_shape, v_shape)
    grid = Grid(*parts, shape[-2], k_shape[-2])
    if grid.batch is not None:
        check_batch(grid, "q", shape, 4)
    xp = namespace_named(library)
    if not q.dtype == k.dtype == v.dtype:
        dtype = xp.result_type(q.dtype, k.dtype, v.dtype)
        q, k, v = (xp.astype(x, dtype, copy=False) for x in (q, k, v))
    if len(shape) != 4 or not shape[0] == k_shape[0] == v_shape[0]:
        q, k, v = (_four_axes(xp, x, shape[:-3]) for x in (q, k, v))
    scale = 1 / math.sqrt(shape[-1]) if scale is None else _checked_scale(scale)
    if scale < 1e-30:  # fused kernels scale after they write -inf, so theirs must be positive
        q, scale = (-q, -scale) if scale < -1e-30 else (q * 0, 1.0)
    if 0 in shape or 0 in k_shape:
        output, lse = portable.nothing_seen(q, k, v)
    else:
        output, lse = backend_for(library).attention(q, k, v, grid, scale)
    if len(shape) != 4:
        output, lse = xp.reshape(output, (*shape[:-1], v.shape[-1])), xp.reshape(lse, shape[:-1])
    return (output, lse) if return_lse else output


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if not 2 <= len(q) == len(k) == len(v):
        problem = "they need the same number of axes"
    elif q[-1] != k[-1] or q[-1] == 0 or v[-1] == 0:
        problem = "q and k need the same width, and no width may be 0"
    elif k[-3:-1] != v[-3:-1]:
        problem = "k and v need the same heads and tokens"
    elif len(q) > 2 and q[-3] != k[-3] and (k[-3] == 0 or q[-3] % k[-3] != 0):
        problem = "the heads of k must divide those of q (swap axes if yours are tokens, heads)"
    elif not q[:-3] == k[:-3] == v[:-3] and any(
        n != 1 and n != m for x in (k, v) for n, m in zip(x[:-3], q[:-3], strict=True)
    ):
        problem = "the leading axes of k and v must equal those of q, or be 1"
    else:
        return
    raise ValueError(
        f"q, k and v must be (..., heads, tokens, width), got {q}, {k} and {v}: {problem}"
    )


def _checked_scale(scale: Any) -> float:
    number = isinstance(scale, (int, float))  # torch.compile cannot probe a symbolic one
    if not number and (
        getattr(scale, "requires_grad", False)
        or is_tracer(scale)
        or not hasattr(scale, "__float__")
    ):
        raise TypeError(
            f"scale must be a plain number such as width ** -0.5, got {type(scale).__name__}; "
            "for a learned or traced scale, multiply q and pass scale=1"
        )
    scale = float(scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}; None gives 1 / sqrt(width)")
    return scale  # type: ignore[no-any-return]


def _four_axes(xp: Any, x: Array, lead: tuple[int, ...]) -> Array:
    """`(batch, heads, tokens, width)`: axes between the batch and the heads join the heads."""
    if not lead:
        return xp.reshape(x, (*[1] * (4 - x.ndim), *x.shape))
    x = xp.broadcast_to(x, (*lead, *x.shape[-3:]))
    return xp.reshape(x, (lead[0], math.prod(x.shape[1:-2]), *x.shape[-2:]))


def merge_attention(outputs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Join the `(output, lse)` results of the same queries over disjoint sets of keys.

    >>> output, lse = am.merge_attention([np.array([[1.0]]), np.array([[3.0]])], [np.zeros(1)] * 2)
    >>> output
    array([[2.]])

    A part whose `lse` is -inf is ignored. Where all are, the output and its gradients are zeros.
    """
    outputs, lses = _parts("outputs", outputs), _parts("lses", lses)
    if not outputs or len(outputs) != len(lses):
        raise ValueError(
            f"merge_attention needs one lse for each output, and at least one; got {len(outputs)} "
            f"outputs and {len(lses)} lses. Get them from attention(..., return_lse=True)"
        )
    first = outputs[0]
    for output, lse in zip(outputs, lses, strict=True):
        same_place("an output", output, "the first output", first)
        same_place("an lse", lse, "the first output", first)
        if output.shape != first.shape or lse.shape != first.shape[:-1]:
            raise ValueError(
                f"each output must have shape {tuple(first.shape)} and each lse "
                f"{tuple(first.shape[:-1])}, got {tuple(output.shape)} and {tuple(lse.shape)}"
            )
    target = target_of(first)
    with entered(target):
        return backend_for(target.library).merge(outputs, lses)  # type: ignore[no-any-return]


def _parts(name: str, parts: Any) -> list[Array]:
    """A sequence of arrays, or one array stacked along axis 0."""
    if library_of(parts):
        parts = [parts[i, ...] for i in range(parts.shape[0])]
    return [floats(name, part)[0] for part in parts]
