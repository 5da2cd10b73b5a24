"""Kinds, ranges and bits of dtypes."""

import sys
from typing import Any

import numpy as np

from attnmask._arrays.libraries import Array, Target, target_of

_KINDS = {"b": "bool", "i": "integral", "u": "integral", "f": "real floating"}
_INTEGERS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def kind_of(xp: Any, dtype: Any) -> str:
    """One of "bool", "integral", "real floating" and "other"; NumPy's bfloat16 is floating."""
    if isinstance(dtype, np.dtype):
        bfloat16 = dtype.kind == "V" and dtype.name == "bfloat16"
        return _KINDS.get("f" if bfloat16 else dtype.kind, "other")
    if getattr(dtype, "is_floating_point", False):  # torch's; far quicker than `isdtype`
        return "real floating"
    for kind in ("real floating", "integral", "bool"):
        if xp.isdtype(dtype, kind):
            return kind
    return "other"


def kind_in(x: Array) -> str:
    """`kind_of` an array's dtype."""
    if type(x) is np.ndarray and x.dtype.kind in _KINDS:
        return _KINDS[x.dtype.kind]
    return kind_of(target_of(x).xp, x.dtype)


def float_range(xp: Any, dtype: Any) -> float:
    """The largest finite value of a floating dtype."""
    if isinstance(dtype, np.dtype) and dtype.kind == "V":
        xp = sys.modules["ml_dtypes"]
    return float(xp.finfo(dtype).max)


def default_dtype(target: Target, kind: str) -> Any:
    """The library's default "real floating" or "integral" dtype."""
    return target.xp.asarray(0.0 if kind == "real floating" else 0).dtype


def wide_dtype(xp: Any, dtype: Any) -> Any:
    """The dtype to accumulate in: float32 for half precision, else `dtype` itself."""
    return xp.float32 if getattr(dtype, "itemsize", 4) < 4 else dtype


def bits_of(number: float, dtype: Any) -> np.ndarray:
    """A number in a NumPy floating dtype, as the 0-d integer array with the same bits."""
    value = np.array(number, dtype)
    return value.view(_INTEGERS[value.itemsize])
