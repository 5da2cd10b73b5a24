"""Operations on a matrix of scores, and the two causal functions that are their simplest case."""

import math
from typing import Any

from attnmask._arrays import Array, entered, namespace_named, target_of
from attnmask._backends import backend_for, portable
from attnmask._backends.arguments import fill_for
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import whole_number
from attnmask._layout.grid import Grid
from attnmask._masks.mask import Mask, read_offset, target_for, unpack
from attnmask._masks.patterns import causal
from attnmask._ops.inputs import check_batch, check_out, floats

_UNPLACED = unpack(causal())
_PLACED = {"offset": unpack(causal().at(0))[0], "end": unpack(causal().at("end"))[0]}


def _causal_at(offset: Any) -> tuple[Formula, Leaves]:
    """The parts of `causal().at(offset)`, without the cost of making that mask."""
    kind, leaf = read_offset(offset)
    return _PLACED[kind], (leaf, None)


def build_causal_mask(
    T: int,
    S: int | None = None,
    *,
    offset: Any = None,
    like: Array = None,
    xp: Any = None,
    device: Any = None,
) -> Array:
    """A new `(T, S)` bool array, True where a query may attend: the lower triangle.

    >>> am.build_causal_mask(3)
    array([[ True, False, False],
           [ True,  True, False],
           [ True,  True,  True]])

    It is NumPy unless `like` (an array), or `xp` (torch, jax.numpy, cupy) and `device`, say
    otherwise. `S` defaults to `T`. When they differ, `offset` must give the position of the first
    query: an int, an integer array, or "end". One offset per batch row gives `(batch, 1, T, S)`.
    """
    T = whole_number("T", T, 0)
    S = T if S is None else whole_number("S", S, 0)
    formula, leaves = _UNPLACED if offset is None else _causal_at(offset)
    grid = Grid(formula, leaves, T, S)
    target = target_for(grid, like, xp, device)
    return backend_for(target.library).build(grid, target)


def _prepare(
    scores: Any, formula: Formula, leaves: Leaves, out: Any
) -> tuple[Array, str, Any, Grid]:
    scores, library = floats("scores", scores)
    shape = scores.shape
    if len(shape) < 2:
        raise ValueError(
            f"scores must have shape (..., queries, keys), got {tuple(shape)}; "
            "for one query, add the axis with scores[None]"
        )
    grid, backend = Grid(formula, leaves, shape[-2], shape[-1]), backend_for(library)
    if grid.batch is not None:
        check_batch(grid, "scores", shape, 3)
    if out is not None:
        check_out(out, scores, backend)
    return scores, library, backend, grid


def _apply(scores: Any, formula: Formula, leaves: Leaves, fill: float, out: Any) -> Array:
    scores, library, backend, grid = _prepare(scores, formula, leaves, out)
    if type(fill) is not float or fill != -math.inf:
        fill = fill_for(namespace_named(library), scores.dtype, fill)
    return backend.apply(scores, grid, fill, out)


def apply_causal_mask(
    scores: Any, *, offset: Any = None, fill: float = -math.inf, out: Array = None
) -> Array:
    """A copy of `(..., T, S)` scores with `fill` wherever a key lies in its query's future.

    >>> am.apply_causal_mask(np.ones((2, 2)))
    array([[  1., -inf],
           [  1.,   1.]])

    `offset` is the position of the first query, and is required when `T != S`: an int, an integer
    array (0-d, or one per batch row), or "end" for a growing KV cache. The rest is as `apply_mask`.
    """
    formula, leaves = _UNPLACED if offset is None else _causal_at(offset)
    return _apply(scores, formula, leaves, fill, out)


def apply_mask(scores: Any, mask: Mask, *, fill: float = -math.inf, out: Array = None) -> Array:
    """A copy of `(..., queries, keys)` scores with `fill` in hidden cells, whatever they held.

    >>> am.apply_mask(np.ones((2, 2)), am.sliding_window(1), fill=0)
    array([[1., 0.],
           [0., 1.]])

    Visible scores are kept bit for bit. A finite `fill` beyond the dtype's range becomes the
    nearest finite value. `out` receives the result and is returned; `out=scores` masks in place.
    """
    return _apply(scores, *unpack(mask), fill, out)


def masked_softmax(scores: Any, mask: Mask, *, out: Array = None) -> Array:
    """Softmax over each row's visible scores. Hidden weights are exactly 0, as is an empty row.

    >>> am.masked_softmax(np.zeros((3, 3)), am.causal() & am.key_padding([0, 1, 1]))
    array([[0. , 0. , 0. ],
           [0. , 1. , 0. ],
           [0. , 0.5, 0.5]])

    Half precision accumulates in float32. `out` is as in `apply_mask`.
    """
    scores, _, backend, grid = _prepare(scores, *unpack(mask), out)
    if 0 in scores.shape:
        with entered(target_of(scores)):
            return portable.deliver(scores * 0, out)
    return backend.softmax(scores, grid, out)
