"""Training targets that agree with a mask."""

import functools
import operator
import sys
from typing import Any

from attnmask._arrays import (
    Array,
    default_dtype,
    entered,
    host_values,
    kind_in,
    library_of,
    target_of,
)
from attnmask._formula.leaves import read_array, whole_number, with_axes
from attnmask._layout.cells import evaluate, with_checked_functions
from attnmask._layout.grid import Grid
from attnmask._layout.texts import same_text
from attnmask._layout.vectors import Vectors
from attnmask._masks.mask import Mask, unpack
from attnmask._ops.inputs import check_batch

_NEXT, _THIS = slice(1, None), slice(None, -1)


def next_token_labels(
    input_ids: Any, mask: Mask, *, shift: bool = True, ignore_index: int = -100
) -> Array:
    """Each token's target, the next token; `ignore_index` at padding and at a document's end.

    >>> mask = am.causal() & am.same_document([0, 0, 1, 1, -1])
    >>> am.next_token_labels([5, 6, 7, 8, 0], mask).tolist()
    [6, -100, 8, -100, -100]
    >>> am.next_token_labels([5, 6, 7, 8, 0], mask, shift=False).tolist()
    [-100, 6, -100, 8, -100]

    Shifted labels line up with the logits, for your own cross-entropy. A transformers model shifts
    its `labels=` itself, so give it `shift=False`.

    Only padding and documents drop a target; windows, chunks and prefixes do not. With `from_dense`
    or `from_function`, a target is kept if it sees both itself and the token before it.
    """
    ids = input_ids if library_of(input_ids) else read_array("input_ids", input_ids)
    with_axes("input_ids", ids, (1, 2), "(tokens,) or (batch, tokens)")
    values = host_values(ids) if library_of(ids) == "torch" else None
    if kind_in(ids if values is None else values) != "integral":
        raise TypeError(f"input_ids must hold integers, got {ids.dtype}; pass the token ids")
    ignore_index = whole_number("ignore_index", ignore_index, -(2**31))
    grids = _grids(mask, tuple(ids.shape))
    if values is not None and grids[-1].on_host:  # the mask's data is NumPy already
        labels = _labels(values, grids, shift, ignore_index)
        return sys.modules["torch"].from_numpy(labels)
    return _labels(ids, grids, shift, ignore_index)


def _labels(ids: Array, grids: list[Grid], shift: bool, ignore_index: int) -> Array:
    target = _, xp, device = target_of(ids)
    with entered(target):
        if ids.dtype != xp.int32 and ids.dtype != xp.int64:  # too narrow or unsigned for -100
            ids = xp.astype(ids, default_dtype(target, "integral"))
        every = [Vectors(grid, target) for grid in grids]
        seen = [_next_sees(vectors, keys) for vectors in every for keys in (_THIS, _NEXT)]
        kept = functools.reduce(operator.and_, seen)
        kept = kept if ids.ndim == 2 else kept[0, :]
        if target.library == "numpy":  # in one new array, since fresh pages cost the most
            labels = xp.full(ids.shape, ignore_index, ids.dtype)
            xp.copyto(labels[..., _THIS if shift else _NEXT], ids[..., 1:], where=kept)
            return labels
        ignored = xp.full((), ignore_index, dtype=ids.dtype, device=device)
        labels = xp.where(kept, ids[..., 1:], ignored)
        edge = xp.full_like(ids[..., :1], ignore_index)
        return xp.concat([labels, edge] if shift else [edge, labels], axis=-1)


def _grids(mask: Mask, shape: tuple[int, ...]) -> list[Grid]:
    """The masks under which a target must see itself and the token before it."""
    formula, leaves = unpack(mask)
    whole = Grid(formula, leaves, shape[-1], shape[-1])
    if formula.tree:
        raise ValueError("a node of a tree has no single next token; label each branch as a row")
    if whole.offset != 0:
        raise ValueError(
            "next_token_labels needs the whole sequence, but the mask is placed with .at; "
            "make the labels first, then slice or shard them like the tokens"
        )
    if whole.batch is not None:
        check_batch(whole, "input_ids", shape, 2)
    texts = Grid(same_text(formula, prefixes=False), leaves, shape[-1], shape[-1])
    names = [item.name for item in formula.program if not isinstance(item, str)]
    return [texts, whole] if "from_dense" in names or "from_function" in names else [texts]


def _next_sees(vectors: Vectors, keys: slice) -> Array:
    """Whether each token after the first sees its entry of `keys`: `(batch or 1, tokens - 1)`."""
    xp, device = vectors.xp, vectors.target.device

    def pick(index: int) -> Array:
        axis, vector = vectors.sides[index][0], vectors.side(index)
        return vector[:, None, _NEXT if axis == "q" else keys] if axis else vector[:, None, :]

    def look_up(leaf: int, q: Array, k: Array) -> Array:
        table = vectors.leaf(leaf)
        if table.ndim == 2:
            return table[q, k]
        return table[xp.arange(table.shape[0], device=device)[:, None, None], q, k]

    visible = evaluate(with_checked_functions(vectors), pick, look_up)
    if isinstance(visible, bool):
        return xp.full((1, 1), visible, dtype=xp.bool, device=device)
    return visible[:, 0, :]
