"""Compares two outputs of shape (batch, time, features) on the device that holds them."""

import contextlib
import sys
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from attnmask._arrays import Array, kind_of, library_of, target_of, to_host, wide_dtype
from attnmask._check.reach import Flags

Floats = NDArray[np.float64]


def is_float(x: Array) -> bool:
    return kind_of(target_of(x).xp, x.dtype) == "real floating"


def widened(x: Array) -> Array:
    """Half precision as float32, which every library can compute with and copy to the host."""
    xp = target_of(x).xp
    return xp.astype(x, wide_dtype(xp, x.dtype), copy=False) if is_float(x) else x


@contextlib.contextmanager
def exactly(x: Array) -> Iterator[None]:
    """For arithmetic on outputs: it may overflow, and JAX must not round float64 to float32."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        if library_of(x) == "jax" and x.dtype == np.float64:
            stack.enter_context(sys.modules["jax"].enable_x64(True))
        yield


def epsilon(x: Array) -> float:
    """The spacing of `x`'s dtype around 1, or 0 for integers."""
    xp = target_of(x).xp
    if kind_of(xp, x.dtype) in ("bool", "integral"):
        return 0.0
    return 2.0**-7 if "bfloat16" in str(x.dtype) else float(xp.finfo(x.dtype).eps)


def differ(a: Array, b: Array) -> Flags:
    """Which tokens differ at all. Every probe pays for this, and clean ones for nothing else."""
    if library_of(a) == "torch" and a.is_cpu:  # NumPy compares several times faster than torch
        torch = sys.modules["torch"]
        if a.dtype == b.dtype == torch.bfloat16:
            a, b = a.view(torch.int16), b.view(torch.int16)
        a, b = a.numpy(force=True), b.numpy(force=True)
    with exactly(a):
        return np.asarray(to_host(target_of(a).xp.any(a != b, axis=-1)))


def distance(a: Array, b: Array) -> Floats:
    """Each token's largest change, relative to the largest value of `a` among those that changed.

    Constant cells, such as the -1e9 of a banned token, thus do not set the scale. A cell that is
    NaN in `a` shows nothing; any other change to or from a non-finite value is NaN.
    """
    xp = target_of(a).xp

    def peak(cells: Array) -> Floats:
        return np.array(to_host(xp.max(cells, axis=-1)), np.float64)

    with exactly(a):
        if not epsilon(a):  # float32 cannot tell all large integers apart
            rough = distance(xp.astype(a, xp.float32), xp.astype(b, xp.float32))
            return np.asarray(np.maximum(rough, 1e-7 * differ(a, b)))
        a, b = widened(a), widened(b)
        size = peak(moves := xp.abs(a - b))
        if not np.isfinite(size).all():
            size = peak(moves := xp.where((a != b) & (a == a), moves, 0.0))
            size[np.isinf(size)] = np.nan
            a, moves = (xp.where(xp.isfinite(cells), cells, 0.0) for cells in (a, moves))
        scale = peak(xp.abs(a) * xp.sign(moves)).max()
    return np.asarray(size / (scale or np.nan_to_num(size).max() or 1.0))


def unreadable(out: Array) -> Flags:
    """Tokens with a NaN, or with nothing finite. Some -inf among logits is usual."""
    if not is_float(out):
        return np.zeros(out.shape[:2], bool)
    xp = target_of(out).xp
    with exactly(out):
        high, low = (to_host(widened(extreme(out, axis=-1))) for extreme in (xp.max, xp.min))
    return np.asarray(np.isnan(high) | (np.isinf(high) & (high == low)))


def direction(a: Array, b: Array, row: int) -> NDArray[np.int8]:
    """For each cell of one row: 1 if it rose from `a` to `b`, -1 if it fell, else 0."""
    with exactly(a):
        before, after = (to_host(widened(out[row, ...])).real for out in (a, b))
    return np.asarray((after > before).astype(np.int8) - (after < before))
