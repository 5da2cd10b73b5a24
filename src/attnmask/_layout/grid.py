"""A mask placed on `q_len` queries and `kv_len` keys, with every size checked."""

from typing import Any

from attnmask._arrays import compiling
from attnmask._formula.code import Code, Instructions, lower
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import LIMIT, Host, is_symbolic, thaw_all
from attnmask._layout.coverage import check_coverage, check_offset, check_positions
from attnmask._layout.vectors import is_host

_PLACES = {"offset": ((0, 1),), "positions": ((0, 2), (1, 2))}  # as `Code.batched`


def batched_leaves(formula: Formula, values: list[Any], code: Code | None = None) -> list[int]:
    """The leaves whose axis 0 is the batch."""
    return [
        index
        for index, ndim in _PLACES.get(formula.placement, ())
        + (code or lower(formula.program)).batched
        if not isinstance(values[index], int) and getattr(values[index], "ndim", 0) == ndim
    ]


def batch_of(formula: Formula, values: list[Any], code: Code | None = None) -> int | None:
    """The size of a mask's batch axis, if it has one."""
    batch = None
    for index in batched_leaves(formula, values, code):
        size = values[index].shape[0]
        if batch is None or batch == 1:
            batch = size
        elif size != 1 and size != batch:
            raise ValueError(
                f"the parts of this mask have batch sizes {batch} and {size}; "
                "give them the same batch, or a batch of 1"
            )
    return batch


class Grid:
    """What every operation starts from.

    `diagonals` is `(low, high)` when row i sees exactly the columns `i + low .. i + high`: causal
    masks and windows at a known offset. Those need no vectors, so nothing else is worked out.
    """

    batch: int | None = None
    offset: int | None = None  # the first query's position, if plain, and all tokens are in order
    diagonals: tuple[int, int] | None = None
    covered = False  # whether the checks have shown that the data covers every position
    _code: Code | None = None

    def __init__(self, formula: Formula, leaves: Leaves, q_len: int, kv_len: int) -> None:
        self.formula, self.leaves, self.q_len, self.kv_len = formula, leaves, q_len, kv_len
        self.values: Any = leaves
        placement = formula.placement
        offset: Any = 0
        if placement == "offset":
            offset = leaves[0]
            check_offset(self, offset)
        elif placement == "end":
            offset = kv_len - q_len
            if offset < 0:
                raise ValueError(
                    f'offset="end" needs at least as many keys as queries, got {q_len} queries and '
                    f"{kv_len} keys; pass the first query's position as an integer offset"
                )
        elif not placement and q_len != kv_len and self.code.relates:
            raise ValueError(
                f"{q_len} queries and {kv_len} keys: say where the queries sit. "
                'offset="end" is right when they are the last of the keys, as with a growing KV '
                "cache; offset=0 when they are the first, as torch's is_causal assumes; a "
                "preallocated cache passes its write index. On a Mask, use .at(offset=...)"
            )
        if type(offset) is int and placement != "positions":
            self.offset, band = offset, formula.band
            if band is not None:
                low, high = band
                self.diagonals = (low + offset if low > -LIMIT else -LIMIT, high + offset)
                return
        self.values = thaw_all(leaves)
        self.batch = batch_of(formula, self.values, self.code)
        if placement == "positions":
            check_positions(self)
        self.covered = self._check_coverage()

    def _check_coverage(self) -> bool:
        return check_coverage(self)

    def start(self, axis: str) -> int | None:
        """The position of the first query or key, if it is known here and the rest follow it."""
        placement = self.formula.placement
        if placement == "positions":
            return 0 if self.values[axis == "k"] is None else None
        if axis == "k" or not placement:
            return 0
        return self.offset if self.static else None

    def in_order(self, axis: str) -> bool:
        """Whether looking data up by the position of a query or a key is just a slice of it."""
        return self.covered and self.start(axis) is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the mask as an array."""
        size = (self.q_len, self.kv_len)
        return size if self.batch is None else (self.batch, 1, *size)

    @property
    def code(self) -> Code:
        if self._code is None:
            self._code = lower(self.formula.program)
        return self._code

    @property
    def unguarded(self) -> bool:
        """Whether the checks here have shown that no guard can fire."""
        return self.diagonals is not None or (
            self.covered and self.formula.placement != "positions"
        )

    @property
    def instructions(self) -> Instructions:
        """The code to run."""
        return self.code.body if self.unguarded else self.code.guarded

    @property
    def static(self) -> bool:
        """Whether the lengths are plain numbers, so that a plan can be made on the host."""
        if compiling():
            return False
        q_len, kv_len = self.q_len, self.kv_len
        return type(q_len) is type(kv_len) is int or not (is_symbolic(q_len) or is_symbolic(kv_len))

    @property
    def readable(self) -> bool:
        """Whether all of the mask's data is in host memory."""
        return all(map(is_host, self.values))

    @property
    def on_host(self) -> bool:
        """Whether NumPy alone can say what every cell is."""
        return self.static and self.readable and not self.code.functions

    @property
    def key_bytes(self) -> int:
        """About how much memory a cache holds on to through `key`."""
        return 512 * len(self.formula.program)

    @property
    def key(self) -> object:
        """Stands for the cells in caches; None if they may differ from one call to the next."""
        if self.diagonals is not None:
            return (self.q_len, self.kv_len, self.diagonals)
        code = self.code
        parts: list[Any] = [code, self.formula.placement, self.q_len, self.kv_len]
        for leaf in self.leaves:
            if leaf is None or type(leaf) is int:
                parts.append(leaf)
            elif type(leaf) is Host and leaf.token:
                parts.append(leaf.token)
            else:
                return None
        return None if code.functions else tuple(parts)


class GuardedGrid(Grid):
    """For leaves that a compiled graph passes at run time: what they do not cover is hidden."""

    def _check_coverage(self) -> bool:
        return not self.code.demands  # shapes were checked when the graph was traced
