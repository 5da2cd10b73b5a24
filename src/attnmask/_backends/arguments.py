"""Checks of `fill=` and `out=` that all backends share."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import float_range, is_tracer

_HALF_MAX = 65504.0  # no floating dtype that holds scores has a smaller range than float16


def fill_for(xp: Any, dtype: Any, fill: Any) -> float:
    """`fill` as a float that `dtype` can hold: a finite one stays finite."""
    if type(fill) is not float:
        if isinstance(fill, (str, bytes, bool, complex)) or not hasattr(fill, "__float__"):
            raise TypeError(f"fill must be a real number such as -math.inf, got {fill!r}")
        if getattr(fill, "ndim", 0):
            raise TypeError(f"fill must be one number, got shape {tuple(fill.shape)}")
        if is_tracer(fill):
            raise TypeError("fill must be a plain number such as -1e9, got a traced array")
        fill = float(max(-(10**308), min(fill, 10**308)) if type(fill) is int else fill)
    if fill == -math.inf or -_HALF_MAX <= fill <= _HALF_MAX or fill == math.inf:
        return fill  # type: ignore[no-any-return]
    if fill != fill:
        raise ValueError("fill is NaN, which would spoil every row; use -inf or a finite number")
    most = float_range(xp, dtype)
    return max(-most, min(most, fill))


class Memory(NamedTuple):
    """Where an array's elements are, on any device. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def shadow(self) -> np.ndarray:
        """A NumPy array at the same addresses, only ever used to compare them."""
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|S{self.itemsize}",  # "V" without "descr" crashes NumPy 2.1
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_distinct_cells(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Refuse an `out` in which several cells are one piece of memory."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in shape:
            raise ValueError(
                "out is a broadcast or overlapping view, whose cells share memory; "
                "leave out= out, or pass a copy"
            )
        reach += stride * (size - 1)


def check_overlap(scores: Memory, out: Memory) -> None:
    """Refuse an `out` that shares memory with `scores` without being the same view of it."""
    if 0 in out.shape:
        return
    steps = zip(out.shape, scores.strides, out.strides, strict=True)
    same = scores.address == out.address and all(n == 1 or a == b for n, a, b in steps)
    if not same and np.shares_memory(scores.shadow(), out.shadow()):
        raise ValueError(
            "out overlaps scores without being the same view, so writing would change what is "
            "still to be read; pass out=scores to work in place, or a separate array"
        )
