"""Masks from the arrays that frameworks already use."""

from typing import Any

import numpy as np

from attnmask._arrays import Array, entered, kind_of, library_of, target_of
from attnmask._formula.leaves import read_array, whole_number, with_axes
from attnmask._formula.terms import Data, K, Q, Rule
from attnmask._masks.define import data_from, pattern
from attnmask._masks.mask import Mask

_WEAKEST_FILL = -1000.0  # below BERT's -10000, above any bias that is meant to leave a weight


def from_dense(array: Any, *, convention: str, heads: int | None = None) -> Mask:
    """A mask from cells: `(q, kv)`, `(batch, 1, q, kv)`, or `(batch * heads, q, kv)` and `heads`.

    >>> print(am.from_dense([[0, -1e9], [0, 0]], convention="additive").show(2))
    # .
    # #

    `convention` says what the array means, and is never guessed: "visible" (True or 1 may attend:
    SDPA, JAX), "hidden" (True or 1 may not: `nn.MultiheadAttention`) or "additive" (0 may attend,
    -1000 or less may not). A single row, as in `(batch, 1, 1, kv)`, serves every query. For a
    `(batch, tokens)` padding mask, use `key_padding`.
    """
    if convention not in ("visible", "hidden", "additive"):
        raise ValueError(
            f'convention must be "visible", "hidden" or "additive", got {convention!r}'
        )
    described = isinstance(array, Mask) or type(array).__name__ == "CausalBias"  # has no cells
    if described or not (library_of(array) or isinstance(array, (list, tuple))):
        raise TypeError(
            f"array must be an array or nested lists, got {type(array).__name__}. Get its cells "
            "first: create_mask(block_mask.mask_mod, ...) for FlexAttention, mask[:, :] for splash"
        )
    values = with_axes(
        "array",
        read_array("array", array),
        (2, 3, 4),
        "(q, kv), (batch, 1, q, kv) or (batch * heads, q, kv)",
    )
    with entered(target_of(values)):
        visible = _one_head(_visible(values, convention), heads)
        table = data_from(visible, array)
        rule = _rule(visible, table)
    one_head: dict[str, Any] = {"heads": 1} if visible.ndim == 3 else {}
    return pattern("from_dense", rule, table, convention="visible", **one_head)


def _rule(visible: Array, table: Data) -> Rule:
    if visible.shape[-2] == 1:
        return data_from(visible[..., 0, :])[K] == 1
    return Rule(("dense", table, Q.then("rows", table).side, K.then("cols", table).side))


def _visible(values: Array, convention: str) -> Array:
    """The visible cells. A contradiction raises on the host, and elsewhere hides every cell."""
    xp = target_of(values).xp
    kind = kind_of(xp, values.dtype)
    if kind == "other" or (kind == "bool" and convention == "additive"):
        raise TypeError(
            f"a {values.dtype} array cannot have convention={convention!r}; an additive mask holds "
            'numbers, and a bool one is "visible" or "hidden"'
        )
    if kind == "bool":
        return values if convention == "visible" else ~values
    additive = convention == "additive"
    zero, other = values == 0, values <= _WEAKEST_FILL if additive else values == 1
    fits, visible = zero | other, other if convention == "visible" else zero
    if not isinstance(values, np.ndarray):
        return visible & xp.all(fits)
    if fits.all():
        return visible
    if additive:
        allowed = "large negative values"
        remedy = (
            'Adding 0/1 values hides nothing: they are "visible" or "hidden". A bias is no mask'
        )
    else:
        allowed, remedy = "1", 'For 0 and -inf, use convention="additive"'
    raise ValueError(
        f"convention={convention!r} allows only 0 and {allowed}, but the array holds "
        f"{values[~fits][0]}. {remedy}"
    )


def _one_head(visible: Array, heads: int | None) -> Array:
    """`(q, kv)` or `(batch, q, kv)` cells, which every head must share."""
    xp = target_of(visible).xp
    if visible.ndim == 2:
        return visible
    if visible.ndim == 3:
        if heads is None or visible.shape[0] % whole_number("heads", heads, 1):
            raise ValueError(
                f"a 3-D array is (batch * heads, q, kv), so it needs heads= that divides "
                f"{visible.shape[0]}, got {heads}; for (batch, q, kv) pass heads=1"
            )
        visible = xp.reshape(visible, (visible.shape[0] // heads, heads, *visible.shape[1:]))
    if visible.shape[1] == 1:
        return visible[:, 0, :, :]
    if not isinstance(visible, np.ndarray):
        raise ValueError(
            "the heads of a traced or GPU array cannot be compared; if they are the same, pass one "
            "of them, as (batch, 1, q, kv)"
        )
    if (visible != visible[:, :1]).any():
        raise ValueError("the array differs by head, which a Mask cannot; make one for each head")
    return visible[:, 0]
