"""Large CPU tensors on huge pages. Without them, page faults cost several times the work itself."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnmask._arrays import Array

_HUGE = 2 << 20
_ANY_SIZE: Any = ctypes.c_char * (sys.maxsize // 2)
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(like: Array, shape: Sequence[int]) -> Array:
    """A new, `advised` tensor with the dtype and device of `like`."""
    return advised(like.new_empty(shape))


def advised(result: Array) -> Array:
    """A new tensor, still ordinary and resizable, with the advice that NumPy gives its own."""
    size = result.nbytes
    if size >= 4 * _HUGE and _ADVICE is not None:
        lead = -result.data_ptr() % mmap.PAGESIZE
        _madvise(result.data_ptr() + lead, size - lead, _ADVICE)
    return result


def numpy_view(x: Array, shape: Sequence[int], dtype: Any) -> np.ndarray:
    """A contiguous tensor's memory, while it lives. After `.numpy()` it could not be resized."""
    return np.ndarray(shape, dtype, _ANY_SIZE.from_address(x.data_ptr()))
