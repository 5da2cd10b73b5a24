"""Which keys each query may depend on once a mask has been applied in several layers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Ints = NDArray[np.intp]


@dataclass(frozen=True)
class Reach:
    """Reachable keys as runs: query `owner[i]` reaches keys `start[i] <= k < stop[i]`.

    Indices count the tokens of all rows in one line. Most masks have a run or two per query, so
    planning a probe costs O(tokens).
    """

    owner: Ints
    start: Ints
    stop: Ints
    judged: Flags  # (batch, time); False for queries that may depend on anything
    padding: Flags  # (batch, time)
    closed: bool  # whether more layers would reach no further

    @classmethod
    def of(cls, visible: Flags, padding: Flags, batch: int, layers: int | None) -> Self:
        """From `visible`, (1 or batch, time, time), and the keys that are hidden for good."""
        length = visible.shape[-1]
        judged = np.broadcast_to(visible.any(-1) & ~padding, (batch, length))
        grids = [_spread(*row, layers) for row in zip(visible, judged, strict=False)]
        runs = [_runs(grid) for grid, _ in grids]
        lines = np.concatenate([runs[row % len(runs)] + row * length for row in range(batch)], 1)
        owner, start, stop = lines
        closed = all(closed for _, closed in grids)
        return cls(owner, start, stop, judged, np.broadcast_to(padding, judged.shape), closed)

    def blind_to(self, keys: Flags) -> Flags:
        """The judged queries that reach none of `keys`."""
        before = np.concatenate([[0], keys.cumsum()])
        blind = self.judged.flatten()
        blind[self.owner[before[self.stop] > before[self.start]]] = False
        return blind.reshape(keys.shape)

    def hidden_from(self, queries: Flags) -> Flags:
        """The keys that none of `queries` reaches."""
        chosen = queries.ravel()[self.owner]
        return ~_paint(self.start[chosen], self.stop[chosen], queries.size).reshape(queries.shape)

    def grid(self, row: int, queries: Ints | None = None) -> Flags:
        """What `queries` (sorted; by default all) of one batch row reach: (queries, time)."""
        length = self.judged.shape[1]
        owners = row * length + (np.arange(length) if queries is None else queries)
        chosen = np.isin(self.owner, owners)
        shift = (np.searchsorted(owners, self.owner[chosen]) - row) * length
        cells = _paint(self.start[chosen] + shift, self.stop[chosen] + shift, len(owners) * length)
        return cells.reshape(-1, length)


class CausalReach(Reach):
    """Every earlier key of the query's own row, which makes planning several times quicker."""

    def __init__(self, judged: Flags) -> None:
        tokens = np.arange(judged.size)
        first = tokens - tokens % judged.shape[1]
        super().__init__(tokens, first, tokens + 1, judged, np.zeros_like(judged), closed=True)

    def blind_to(self, keys: Flags) -> Flags:
        return self.judged & ~np.logical_or.accumulate(keys, 1)

    def hidden_from(self, queries: Flags) -> Flags:
        return ~np.logical_or.accumulate(queries[:, ::-1], 1)[:, ::-1]


def _paint(start: Ints, stop: Ints, size: int) -> Flags:
    """True inside the union of the runs."""
    edges = np.zeros(size + 1, np.int32)
    np.add.at(edges, start, np.int32(1))
    np.add.at(edges, stop, np.int32(-1))
    return edges[:-1].cumsum(dtype=np.int32) > 0


def _runs(grid: Flags) -> Ints:
    query, edge = np.nonzero(np.diff(grid, axis=1, prepend=False, append=False))
    return np.stack([query[::2], edge[::2], edge[1::2]])


def _compose(first: Flags, second: Flags) -> Flags:
    """The boolean matrix product, on packed bits. A row that extends the last one reuses it."""
    rows = np.packbits(second, axis=1)
    out = np.zeros_like(rows)
    for query, keys in enumerate(first):
        if query and not (first[query - 1] > keys).any():
            out[query], keys = out[query - 1], keys > first[query - 1]
        out[query] |= np.bitwise_or.reduce(rows[keys], axis=0)
    return np.unpackbits(out, axis=1, count=len(second)).view(bool)


def _spread(visible: Flags, judged: Flags, layers: int | None) -> tuple[Flags, bool]:
    """What `layers` layers reach, and whether that is all that any number of them reaches."""
    step = visible | np.eye(len(visible), dtype=bool)  # a residual stream carries the own token
    doubled = _compose(step, step)
    further = (doubled > step) & judged[:, None]
    if not further.any():
        return step, True
    if layers is None:
        query, key = divmod(int(further.argmax()), len(step))
        raise ValueError(
            f"layers is required for this mask: it hides key {key} from query {query}, but two "
            "stacked layers carry that key there legitimately. Pass layers=, the number of "
            "attention layers in the model."
        )
    reach = step
    for bit in f"{layers:b}"[1:]:
        reach = doubled if reach is step else _compose(reach, reach)
        if bit == "1":
            reach = _compose(reach, step)
    return reach, False
