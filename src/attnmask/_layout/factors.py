"""A formula as the conditions that `&` joins, sorted by what a framework can say about each."""

from typing import NamedTuple

import numpy as np

from attnmask._arrays import HOST, Array, Target, memoized
from attnmask._formula.code import Code, Instructions, conjuncts, joined
from attnmask._formula.formula import band_of
from attnmask._formula.leaves import LIMIT
from attnmask._layout.cells import cells, cells_at
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors

_CHUNK = 1 << 22  # cells held at a time
_REFLEXIVE = ("block_causal", "dilated", "same_chunk", "same_document", "sliding_window")


class Factors(NamedTuple):
    """A cell is visible when all of these hold."""

    low: int | None  # k - q is at least this
    high: int | None  # and at most this
    keys: Instructions  # what depends on the key alone
    queries: Instructions  # on the query alone
    groups: tuple[int, ...]  # key sides whose value the query must share: documents, chunks
    other: bool  # whether there is anything else


@memoized
def _sort(code: Code, unguarded: bool) -> Factors:
    sides = code.sides
    low, high, keys, queries, groups, other = -LIMIT, LIMIT, [], [], [], False
    for part in conjuncts(code.body if unguarded else code.guarded):
        terms = [term for term in part if not isinstance(term, str)]
        axes = "".join([sides[index][0] for term in terms for index in term[2:]])
        if "q" not in axes:
            keys.append(part)
        elif "k" not in axes:
            queries.append(part)
        elif len(part) > 1 or part[0][0] != "cmp":
            other = True
        else:
            _, op, left, right = part[0]
            band = band_of(("cmp", op, sides[left], sides[right]))
            if band is not None:
                low, high = max(low, band[0]), min(high, band[1])
            elif op == "==" and sides[left][1] == sides[right][1]:
                groups.append(left if sides[left][0] == "k" else right)
            else:
                other = True
    return Factors(
        None if low == -LIMIT else low,
        None if high == LIMIT else high,
        joined(keys),
        joined(queries),
        tuple(groups),
        other,
    )


def factors(grid: Grid) -> Factors:
    """The factors of a placed mask."""
    return _sort(grid.code, grid.unguarded)


def tested(vectors: Vectors, instructions: Instructions) -> Array:
    """The cells of some factors alone, broadcastable to `(batch, q, kv)`."""
    return cells_at(vectors, lambda vector, _: vector, instructions or ("true",))


class Outline(NamedTuple):
    """Row i sees the columns `i + low .. i + high` that are set in `keys`. None is no limit."""

    low: int | None
    high: int | None
    keys: Array  # (batch or 1, 1, kv)

    @property
    def banded(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def causal(self) -> bool:
        """Whether the band is the triangle that the frameworks' flags stand for."""
        if self.low is None and self.high == 0:  # noqa: SIM103 (a branch settles a symbolic bool)
            return True
        return False


def outline(grid: Grid, target: Target) -> Outline | None:
    """The mask as a band and key padding, if it is no more than that. Idle limits are dropped.

    `keys` is NumPy if the data is on the host. Otherwise it is on `target`, and has no band.
    """
    low, high, keys, queries, groups, other = factors(grid)
    if queries or groups or other:
        return None
    if low is not None or high is not None:
        offset = grid.offset
        if offset is None:
            return None
        # Comparing a compiler's dynamic length with a window would pin the graph to one side of it.
        static, last = grid.static, grid.formula.placement == "end"
        if low is not None:
            low = None if static and low + offset + grid.q_len <= 1 else low + offset
        if high is not None:
            idle = (static or last) and high + offset + 1 >= grid.kv_len
            high = None if idle else high + offset
    if not keys:
        return Outline(low, high, None)
    if not grid.on_host and (low is not None or high is not None):
        return None
    vectors = Vectors(grid, HOST if grid.on_host else target)
    flags = tested(vectors, keys)
    if grid.on_host and flags.all():
        return Outline(low, high, None)
    if flags.shape[2] != grid.kv_len:
        flags = vectors.xp.broadcast_to(flags, (flags.shape[0], 1, grid.kv_len))
    return Outline(low, high, flags)


def has_keys(grid: Grid, form: Outline) -> bool:
    """Whether every query of an outline is known to see some key."""
    q_len, kv_len, (low, high, keys) = grid.q_len, grid.kv_len, form
    if keys is None:
        ordered = low is None or high is None or low <= high
        return ordered and (high is None or high >= 0) and (low is None or low + q_len <= kv_len)
    if not isinstance(keys, np.ndarray):
        return False
    if low is None:  # no row sees less than the first
        return bool(keys[..., : None if high is None else max(high + 1, 0)].any(-1).all())
    before = np.cumulative_sum(keys[:, 0], axis=1, include_initial=True)
    rows = np.arange(q_len)
    stops = (rows + (kv_len if high is None else high + 1)).clip(0, kv_len)
    return bool((before[:, stops] > before[:, (rows + low).clip(0, kv_len)]).all())


def is_reflexive(grid: Grid) -> bool:
    """Whether a query that sees any key is known to see its own. `&` and `|` preserve that."""
    for item in grid.formula.program:
        if isinstance(item, str):
            fits = item != "~"
        else:
            band = None if item.keeps else band_of(item.rule)
            fits = item.name in _REFLEXIVE if band is None else band[0] <= 0 <= band[1]
        if not fits:
            return False
    return True


def empty_rows(vectors: Vectors) -> np.ndarray:
    """Which queries see no key, as `(batch or 1, q)`, from NumPy vectors and in bounded memory."""
    grid = vectors.grid
    empty = np.ones((1 if grid.batch is None else grid.batch, grid.q_len), dtype=bool)
    step = max(1, _CHUNK // max(1, len(empty) * grid.kv_len))
    for start in range(0, grid.q_len if grid.kv_len else 0, step):
        rows = slice(start, start + step)
        empty[:, rows] = ~cells(vectors, rows).any(-1)
    return empty
