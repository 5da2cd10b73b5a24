"""The integer vectors that a formula compares, computed on one device."""

from typing import Any, Protocol

import numpy as np

from attnmask._arrays import HOST, Array, Target, capturing, compiling, library_of
from attnmask._formula.code import Code
from attnmask._formula.formula import Formula
from attnmask._formula.terms import BATCHED_NDIM, Step


class Placed(Protocol):
    """The part of a `Grid` that vectors are made from."""

    formula: Formula
    values: Any
    q_len: int
    kv_len: int
    offset: int | None
    covered: bool

    @property
    def code(self) -> Code: ...

    @property
    def static(self) -> bool: ...

    def start(self, axis: str) -> int | None: ...


def is_host(value: Any) -> bool:
    """Whether a thawed leaf can be read with NumPy."""
    return value is None or isinstance(value, (int, np.ndarray))


def extent(step: Step, values: Any) -> int:
    """How many positions a step covers."""
    op, operand = step
    size: int = operand if op == "within" else values[operand].shape[-2 if op == "rows" else -1]
    return size


class Vectors:
    """Each side of a formula as a `(batch or 1, tokens or 1)` array, computed when first needed.

    Without a target they are NumPy, for planning, and a side that needs device data is None.
    """

    def __init__(self, grid: Placed, target: Target | None = None) -> None:
        self.grid: Any = grid
        self.planning = target is None
        self.target = target = target or HOST
        self.xp = target.xp
        self.sides = grid.code.sides
        self.dtype = np.int32 if target.library == "numpy" else self._integer_dtype()
        self._sides: dict[Any, Array] = {}
        self._leaves: dict[int, Array] = {}

    def _integer_dtype(self) -> Any:
        # JAX's `int` is as wide as its configuration allows.
        return int if self.target.library == "jax" else self.xp.int64

    def side(self, index: int) -> Array:
        """The vector of side `index`."""
        return self._compute(*self.sides[index])

    def leaf(self, index: int) -> Array:
        """A leaf on the target's device. Ints stay ints."""
        value = self.grid.values[index]
        if self.target.library == "numpy" and type(value) is np.ndarray:
            return value
        if value is None or not library_of(value):
            return value
        if self.planning and not is_host(value):
            return None
        if index not in self._leaves:
            library, target = library_of(value), self.target
            if library not in ("numpy", target.library):
                raise TypeError(
                    f"the mask holds traced or device data from {library}, but the other arrays "
                    f"are from {target.library}; build it from {target.library} arrays or lists"
                )
            if library != target.library and not compiling():
                if capturing(target):  # a replay would copy from memory that has been freed
                    raise RuntimeError(
                        "the mask holds lists or host arrays, whose upload cannot be captured in a "
                        "CUDA graph; build it from arrays that are on the GPU already"
                    )
                value = np.array(value)  # some libraries cannot wrap read-only memory
            if library != "jax":
                value = self.xp.asarray(value, device=target.device)
            self._leaves[index] = value
        return self._leaves[index]

    def _integers(self, index: int, per_row: bool = False) -> Array:
        """A leaf as integers with two axes, of which the first is the batch."""
        value = self.leaf(index)
        if self.target.library == "numpy" and isinstance(value, np.ndarray):
            value = value.astype(np.int64 if value.itemsize == 8 else np.int32, copy=False)
        elif library_of(value):
            value = self.xp.astype(value, self.dtype, copy=False)
        else:
            return value
        if per_row:
            return self.xp.reshape(value, (value.shape[0] if value.ndim else 1, 1))
        return value if value.ndim == 2 else value[None, :]

    def _full(self, value: Any) -> Array:
        if value is None or library_of(value):
            return value
        if self.target.library == "numpy":
            return np.array(value, np.int32, ndmin=2)
        return self.xp.full((1, 1), value, dtype=self.dtype, device=self.target.device)

    def positions(self, axis: str) -> Array:
        """Where the queries ("q") or the keys ("k") sit."""
        grid, placement = self.grid, self.grid.formula.placement
        which = 1 if axis == "k" else 0
        if placement == "positions" and grid.values[which] is not None:
            return self._integers(which)
        length = grid.kv_len if which else grid.q_len
        slots = self.xp.arange(length, dtype=self.dtype, device=self.target.device)[None, :]
        if which or placement not in ("offset", "end"):
            return slots
        offset = grid.kv_len - length if placement == "end" else self._integers(0, per_row=True)
        return None if offset is None else slots + offset

    def _compute(self, axis: str, steps: tuple[Step, ...]) -> Array:
        if (axis, steps) not in self._sides:
            if not axis:
                value = self._shared(*steps[0])
            elif not steps:
                value = self.positions(axis)
            elif len(steps) == 1 and steps[0][0] == "take" and self.grid.in_order(axis):
                value, start = self._integers(steps[0][1]), self.grid.start(axis)
                length = self.grid.kv_len if axis == "k" else self.grid.q_len
                value = None if value is None else value[:, start : start + length]
            else:
                value = self._compute(axis, steps[:-1])
                value = None if value is None else self._step(value, *steps[-1])
            self._sides[axis, steps] = value
        return self._sides[axis, steps]

    def _shared(self, op: str, operand: Any) -> Array:
        if op == "value":
            return self._full(self._integers(operand, per_row=True))
        return self._full(extent(operand, self.grid.values) if op == "extent" else operand)

    def _step(self, x: Array, op: str, operand: Any) -> Array:
        xp = self.xp
        if op in ("within", "fits"):
            return x
        if op in ("rows", "cols"):
            return self._clamp(x, extent((op, operand), self.grid.values))
        if op == "from_end":
            return (self.grid.kv_len - 1) - x
        if op not in BATCHED_NDIM:
            if op in ("max", "min"):
                return (xp.maximum if op == "max" else xp.minimum)(x, self._full(operand))
            return x + operand if op == "add" else x // operand if op == "div" else x % operand
        data = self._integers(operand, per_row=op == "minus")
        if data is None:
            return None
        if op == "minus":
            return x - data
        return self._take(data, x) if op == "take" else self._bucket(data, x)

    def _clamp(self, index: Array, size: int) -> Array:
        """Make an index safe to read with. The guards hide every cell where this changed it."""
        return self.xp.minimum(self.xp.maximum(index, self._full(0)), self._full(size - 1))

    def _take(self, table: Array, index: Array) -> Array:
        xp = self.xp
        if table.shape[1] == 0:
            return index
        index = self._clamp(index, table.shape[1])
        if index.shape[0] == 1:
            return xp.take(table, index[0, :], axis=1)
        table = xp.broadcast_to(table, (index.shape[0], table.shape[1]))
        if self.target.library == "torch":  # its take_along_axis compiles once for each length
            return table.gather(1, index)
        return xp.take_along_axis(table, index, axis=1)

    def _bucket(self, bounds: Array, x: Array) -> Array:
        """How many of the sorted `bounds` are at most `x`."""
        xp, size = self.xp, bounds.shape[1]
        if bounds.shape[0] == 1:
            return xp.astype(xp.searchsorted(bounds[0, :], x, side="right"), self.dtype)
        if self.target.library == "torch":  # one graph for any number of bounds
            x = x.expand(bounds.shape[0], -1).contiguous()
            return xp.searchsorted(bounds.contiguous(), x, side="right")
        count, stride = x * 0, 1  # the standard has no batched search
        while 2 * stride <= size:
            stride *= 2
        while stride:
            fits = (count + stride <= size) & (self._take(bounds, count + (stride - 1)) <= x)
            count = xp.where(fits, count + stride, count)
            stride //= 2
        return count
