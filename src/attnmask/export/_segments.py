"""Where a mask whose data is on the host cuts the flat queries and keys into segments."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from attnmask._arrays import HOST, extremes
from attnmask._layout.factors import Factors, tested
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors


def segments(grid: Grid, parts: Factors, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The cumulative lengths of the queries and of the keys, over `rows` batch rows."""
    return (_self_attention if grid.code.relates else _keys_alone)(grid, parts, rows)


def refuse(what: str, remedy: str = "use to_flex or to_sdpa") -> NoReturn:
    raise ValueError(f"cumulative lengths cannot express {what}; {remedy}")


def _filled(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`x` at its full shape. Not a view: NumPy is slow over an axis whose stride is 0."""
    return x if x.shape == shape else np.broadcast_to(x, shape).copy()


def _flags(vectors: Vectors, instructions: Any, rows: int, length: int) -> np.ndarray:
    if not instructions:
        return np.ones((rows, length), bool)
    flags = tested(vectors, instructions)
    return _filled(flags.reshape(len(flags), flags.shape[1] * flags.shape[2]), (rows, length))


def _keys_alone(grid: Grid, parts: Factors, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """All queries of a row see one run of keys. The keys around it are segments without queries."""
    seen = _flags(Vectors(grid, HOST), parts.keys, rows, grid.kv_len)
    start = (seen.cumsum(1) == 0).sum(1)
    stop = start + seen.sum(1)
    if (seen & (np.arange(grid.kv_len) >= stop[:, None])).any():
        refuse("hidden keys between visible ones")
    row = np.arange(rows)[:, None]
    q = (row + np.array([0, 1, 1])) * grid.q_len
    k = row * grid.kv_len + np.stack([start, stop, np.full(rows, grid.kv_len)], axis=1)
    q, k = np.append(0, q), np.append(0, k)
    used = np.append(True, (q[1:] > q[:-1]) | (k[1:] > k[:-1]))
    return q[used], k[used]


def _self_attention(grid: Grid, parts: Factors, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut where the document changes. A query that sees no key gets a segment of its own."""
    q_len, kv_len = grid.q_len, grid.kv_len
    if grid.formula.placement == "positions":
        refuse("queries at listed positions")
    vectors = Vectors(grid, HOST)
    offsets = np.zeros(rows, int) + (vectors.leaf(0) if grid.offset is None else grid.offset)
    if extremes(offsets)[1] + q_len > kv_len:
        refuse("queries that lie after the last key")
    runs = _runs(vectors, parts, offsets)
    if q_len == kv_len and runs.rising and not np.count_nonzero(~(runs.seen & runs.asks)):
        return runs.cuts, runs.cuts  # each run is a whole document
    top = runs.row * kv_len + offsets[runs.row]  # the first query of each run's row
    begin, end = np.maximum(runs.cuts[:-1], top), np.minimum(runs.cuts[1:], top + q_len)
    _check_runs(runs, parts, begin, end, top + q_len)
    k, alone = runs.cuts, (~runs.seen & (begin < end)).nonzero()[0]
    if len(alone):
        counts = end[alone] - begin[alone]
        tokens = np.arange(counts.sum()) + (end[alone] - counts.cumsum()).repeat(counts)
        cuts = np.zeros(rows * kv_len + 1, dtype=bool)
        cuts[k] = cuts[tokens] = cuts[tokens + 1] = True
        k = cuts.nonzero()[0]
    if q_len == kv_len:
        return k, k
    row = np.minimum(k // kv_len, rows - 1)
    return row * q_len + (k - row * kv_len - offsets[row]).clip(0, q_len), k


class _Runs(NamedTuple):
    """Stretches of a row's tokens that the mask treats alike."""

    cuts: np.ndarray  # where each starts among the flat keys, and where the last one stops
    row: np.ndarray
    seen: np.ndarray  # as keys
    asks: np.ndarray  # as queries
    labels: list[np.ndarray]  # of documents and chunks
    rising: bool  # whether no label falls within a row


def _runs(vectors: Vectors, parts: Factors, offsets: np.ndarray) -> _Runs:
    rows, q_len, kv_len = len(offsets), vectors.grid.q_len, vectors.grid.kv_len
    seen = _flags(vectors, parts.keys, rows, kv_len)
    asks = _flags(vectors, parts.queries, rows, q_len)
    if q_len != kv_len:
        slot = np.arange(kv_len) - offsets[:, None]
        if parts.high == 0:  # what a preallocated cache holds after the queries
            seen = seen & (slot < q_len)
        given, asks = asks, seen.copy()
        asks[(slot >= 0) & (slot < q_len)] = given.ravel()
    groups = [_filled(vectors.side(side), seen.shape) for side in parts.groups]
    columns = [x.ravel() for x in (seen, asks, *groups)]
    starts = np.zeros(seen.size + 1, dtype=bool)
    starts[:: kv_len or 1] = True
    for x in columns:
        starts[1:-1] |= x[1:] != x[:-1]
    cuts = starts.nonzero()[0]
    row = cuts[:-1] // (kv_len or 1)
    seen, asks, *labels = [x[cuts[:-1]] for x in columns]
    falls = [np.count_nonzero((x[1:] < x[:-1]) & (row[1:] == row[:-1])) for x in labels]
    return _Runs(cuts, row, seen, asks, labels, not any(falls))


def _check_runs(
    runs: _Runs, parts: Factors, begin: np.ndarray, end: np.ndarray, bottom: np.ndarray
) -> None:
    """Refuse unless the queries `begin:end` of each run see just its keys, or see nothing."""
    first, last = _reach(runs)
    asked = begin < end
    if (parts.low is not None or parts.high is not None) and (asked & (last >= bottom)).any():
        refuse("a window over keys that lie after the last query")
    # The queries of a run whose window reaches the document's visible keys.
    near = begin if parts.high is None else np.maximum(begin, first - parts.high)
    far = end if parts.low is None else np.minimum(end, last + 1 - parts.low)
    if (asked & ((runs.asks & (first <= last) & (near < far)) != runs.seen)).any():
        refuse(
            "a padding token that sees other tokens",
            "give the padding a negative document id, as in same_document(valid - 1)",
        )


def _reach(runs: _Runs) -> tuple[np.ndarray, np.ndarray]:
    """For each run, the first and last visible key of its document, which must be one run."""
    keys = [*runs.labels, runs.row]
    order = slice(None) if runs.rising else np.lexsort(keys)
    document, changes = np.empty_like(runs.row), np.zeros_like(runs.seen)
    for x in keys:
        changes[1:] |= x[order][1:] != x[order][:-1]
    document[order] = changes.cumsum()
    shown = document[runs.seen]
    if np.bincount(shown).max(initial=0) > 1:
        refuse("a document in several pieces, as with holes in the padding or dilation")
    first, stop = np.zeros((2, len(document)), int)
    first[shown], stop[shown] = runs.cuts[:-1][runs.seen], runs.cuts[1:][runs.seen]
    return first[document], stop[document] - 1
