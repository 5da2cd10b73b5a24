"""Packed documents, from any of the four ways in which their boundaries are written."""

from typing import Any

import numpy as np

from attnmask._arrays import Array, entered, extremes, library_of, target_of
from attnmask._formula.leaves import LIMIT, in_range, read_integers
from attnmask._formula.terms import Data, K, Q, Rule
from attnmask._masks.define import TOKENS, data_from, one_of, pattern, template
from attnmask._masks.mask import Mask

_NAME = "same_document"


def same_document(
    ids: Any = None, *, lengths: Any = None, cu_seqlens: Any = None, position_ids: Any = None
) -> Mask:
    """Each query sees the keys of its own document. Join it with `causal()` for a decoder.

    >>> print(am.same_document([7, 7, 3, -1]).show(4))
    # # . .
    # # . .
    . . # .
    . . . .

    Give one of: a document `ids` per token, where a negative id belongs to no document; document
    `lengths` or their running sum `cu_seqlens` (from 0), after which the rest of the row belongs to
    no document; or `position_ids`, where a document starts at each 0. Each may have a batch axis.
    """
    name = one_of(_NAME, ids=ids, lengths=lengths, cu_seqlens=cu_seqlens, position_ids=position_ids)
    if name in ("ids", "position_ids"):
        source = position_ids if ids is None else ids
        array, make = read_integers(name, source, (1, 2), TOKENS), _from_tokens
    else:
        source = cu_seqlens if lengths is None else lengths
        values = cu_seqlens if lengths is None else _padded(lengths)
        array, make = read_integers(name, values, (1, 2), "(n,) or (batch, n)"), _from_bounds
    with entered(target_of(array)):
        return make(name, array, source)


def _padded(lengths: Any) -> Any:
    """Rows with different numbers of documents, padded with empty ones."""
    rows = isinstance(lengths, (list, tuple)) and len(lengths) > 0
    if not rows or not all(isinstance(row, (list, tuple)) for row in lengths):
        return lengths
    most = max(len(row) for row in lengths)
    return [[*row, *[0] * (most - len(row))] for row in lengths]


def _running_sum(xp: Any, x: Array) -> Array:
    """Cumulative sums along the last axis. array-api-compat's own warns under `torch.compile`."""
    return x.cumsum(-1) if library_of(x) in ("numpy", "torch") else xp.cumulative_sum(x, axis=-1)


def _from_tokens(name: str, array: Array, source: Any) -> Mask:
    if name == "position_ids":
        xp = target_of(array).xp
        labels = xp.astype(_running_sum(xp, xp.astype(array == 0, xp.int32)), xp.int32)
    else:
        labels = _renumber(array) if isinstance(array, np.ndarray) else array
    rule = _by_ids if name == "ids" else _by_position_ids
    return rule(data_from(array, source), data_from(labels), data_from(array >= 0))


@template("token", "token", "token")
def _by_ids(ids: Data, label: Data, owned: Data) -> Mask:
    return pattern(_NAME, (label[Q] == label[K]) & (owned[K] == 1), ids)


@template("token", "token", "token")
def _by_position_ids(position_ids: Data, label: Data, owned: Data) -> Mask:
    rule = (label[Q] == label[K]) & (owned[K] == 1) & (owned[Q] == 1)
    return pattern(_NAME, rule, position_ids=position_ids)


def _renumber(ids: np.ndarray) -> np.ndarray:
    """Labels that rise along each row in order of first appearance, and fit 32 bits.

    Tiles are judged by their least and greatest label, which says little about unsorted ids.
    """
    least, most = extremes(ids)
    if -LIMIT < least and most < LIMIT:
        labels = ids.astype(np.int32, order="C")
        if least < 0:  # padding usually comes last
            labels[labels < 0] = most + 1
        flat, length = labels.ravel(), max(ids.shape[-1], 1)
        falls = flat[1:] < flat[:-1]
        falls[length - 1 :: length] = False  # from one row to the next
        if not np.count_nonzero(falls):
            return labels
    rows = np.atleast_2d(ids)
    starts = np.ones(rows.shape, dtype=bool)
    starts[:, 1:] = rows[:, 1:] != rows[:, :-1]
    run = np.cumsum(starts, axis=None, dtype=np.int32).reshape(ids.shape) - 1
    row, value = np.nonzero(starts)[0], rows[starts]
    order = np.lexsort((value, row))  # stable, so a document's first run leads its later ones
    row, value = row[order], value[order]
    leads = np.ones(len(order), dtype=bool)
    leads[1:] = (row[1:] != row[:-1]) | (value[1:] != value[:-1]) | (value[1:] < 0)
    if leads.all():
        return run
    label = np.empty(len(order), dtype=np.int32)
    label[order] = order[leads][np.cumsum(leads) - 1]
    return np.asarray(label[run])


def _from_bounds(name: str, array: Array, source: Any) -> Mask:
    xp = target_of(array).xp
    bounds = in_range(name, array, 0)
    if name == "lengths":
        ends = in_range("the sum of lengths", _running_sum(xp, bounds), 0)
        start = xp.sum(ends[..., :0], axis=-1, keepdims=True, dtype=ends.dtype)  # sharded alike
        bounds = xp.concat([start, ends], axis=-1)
    elif bounds.shape[-1] == 0 or (isinstance(bounds, np.ndarray) and not _rises_from_0(bounds)):
        raise ValueError(
            "cu_seqlens must start at 0 and never fall, as in [0, 3, 5]; "
            "pass the documents' own lengths as lengths="
        )
    rule = _by_lengths if name == "lengths" else _by_cu_seqlens
    return rule(data_from(array, source), data_from(bounds), data_from(bounds[..., -1]))


def _rises_from_0(x: np.ndarray) -> bool:
    return not (np.count_nonzero(x[..., 0]) or np.count_nonzero(x[..., 1:] < x[..., :-1]))


def _between(edges: Data, total: Data) -> Rule:
    q, k = Q.then("bucket", edges), K.then("bucket", edges)
    return (q == k) & (k >= 1) & (K.then("fits", total) < total)


@template("token", "token", "row")
def _by_lengths(lengths: Data, edges: Data, total: Data) -> Mask:
    return pattern(_NAME, _between(edges, total), lengths=lengths)


@template("token", "token", "row")
def _by_cu_seqlens(cu_seqlens: Data, edges: Data, total: Data) -> Mask:
    return pattern(_NAME, _between(edges, total), cu_seqlens=cu_seqlens)
