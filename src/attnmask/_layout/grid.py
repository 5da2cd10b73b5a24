"""A mask placed on `q_len` queries and `kv_len` keys, with every size checked."""

from typing import Any

import numpy as np

from attnmask._arrays import compiling
from attnmask._formula.code import Code, Demand, lower
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import LIMIT, Host, is_symbolic, thaw
from attnmask._layout.vectors import Vectors, extent, is_host


def batch_of(formula: Formula, values: list[Any]) -> int | None:
    """The size of a mask's batch axis, if it has one."""
    placed = {"offset": ((0, 1),), "positions": ((0, 2), (1, 2))}.get(formula.placement, ())
    batch = None
    for index, ndim in placed + lower(formula.program).batched:
        if getattr(values[index], "ndim", 0) != ndim:
            continue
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

    __slots__ = ("batch", "diagonals", "formula", "kv_len", "leaves", "q_len", "values")

    def __init__(self, formula: Formula, leaves: Leaves, q_len: int, kv_len: int) -> None:
        self.formula, self.leaves, self.q_len, self.kv_len = formula, leaves, q_len, kv_len
        self.batch: int | None = None
        self.diagonals: tuple[int, int] | None = None
        self.values: Any = leaves
        placement = formula.placement
        offset = leaves[0] if placement == "offset" else 0
        if placement == "end":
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
        band = formula.band
        if band is not None and type(offset) is int and placement != "positions":
            self.diagonals = (band[0] + offset, band[1] + offset)
            return
        self.values = [thaw(leaf) for leaf in leaves]
        self.batch = batch_of(formula, self.values)
        self._check_positions()
        for demand in self.code.demands:
            self._check_demand(demand)

    @property
    def code(self) -> Code:
        return lower(self.formula.program)

    @property
    def instructions(self) -> tuple[Any, ...]:
        """The code to run: guarded unless the checks here have shown that no guard can fire."""
        code, placement = self.code, self.formula.placement
        checked = not code.demands or (self.static and all(map(is_host, self.values)))
        return code.body if checked and placement != "positions" else code.guarded

    @property
    def static(self) -> bool:
        """Whether the lengths are plain numbers, so that a plan can be made on the host."""
        return not (compiling() or is_symbolic(self.q_len) or is_symbolic(self.kv_len))

    @property
    def on_host(self) -> bool:
        """Whether NumPy alone can say what every cell is."""
        return self.static and all(map(is_host, self.values)) and not self.code.functions

    @property
    def key(self) -> object:
        """Stands for the cells in caches; None if they may differ from one call to the next."""
        parts = [leaf.token or self if isinstance(leaf, Host) else leaf for leaf in self.leaves]
        if self.code.functions or any(type(p) not in (int, object, type(None)) for p in parts):
            return None
        return (self.formula, self.q_len, self.kv_len, *parts)

    def _check_positions(self) -> None:
        if self.formula.placement != "positions":
            return
        q, kv = self.values[:2]
        for name, array, length in (("q", q, self.q_len), ("kv", kv, self.kv_len)):
            if array is not None and array.shape[-1] != length:
                raise ValueError(
                    f"{name}_positions has {array.shape[-1]} entries but {name}_len is {length}; "
                    "give one position for each token"
                )
        if q is None and self.code.relates:
            raise ValueError("this mask depends on the queries, so .at needs q_positions too")

    def _check_demand(self, demand: Demand) -> None:
        """Refuse data that does not cover the sequence, as far as shapes and host values show."""
        name, (op, operand) = demand.pattern, demand.step
        axis, steps = self.code.sides[demand.source]
        placement = self.formula.placement
        listed = placement == "positions" and self.values[axis == "k"] is not None
        if op == "from_end":
            if listed:
                raise ValueError(
                    f'{name}(side="left") counts from the last key, which kv_positions hide; '
                    "pass the valid flags of the whole sequence instead"
                )
            return
        if op == "fits":
            most = self.values[operand]
            readable = not placement and self.static and is_host(most)
            if readable and np.max(most, initial=0) > self.kv_len:
                raise ValueError(
                    f"{name} has lengths that reach {np.max(most)} tokens but there are only "
                    f"{self.kv_len} keys; correct them, or place a part of the sequence with .at"
                )
            return
        size, length = extent(demand.step, self.values), self.kv_len if axis == "k" else self.q_len
        if not steps and (not placement or (axis == "k" and not listed)):
            least = most = length
        elif self.static and length and (self.batch is None or self.batch):
            index = Vectors(self).side(demand.source)
            if index is None:
                return
            least, most = int(index.max(axis=-1).min()) + 1, int(index.max()) + 1
        else:
            return
        if most > size or (not placement and least < size < LIMIT):
            noun = "keys" if axis == "k" else "queries"
            tokens = size + length - (most if most > size else least) if not placement else size
            raise ValueError(
                f"{name} covers {tokens} tokens, but the {noun} span "
                f"{most if placement else length}. Its data is indexed by position, so it must "
                "cover the whole sequence, cache included; to use a part of it, place that with .at"
            )


class GuardedGrid(Grid):
    """For leaves that a compiled graph passes at run time: what they do not cover is hidden."""

    __slots__ = ()

    @property
    def instructions(self) -> tuple[Any, ...]:
        return self.code.guarded

    def _check_demand(self, demand: Demand) -> None:
        """Shapes were checked when the graph was traced."""
