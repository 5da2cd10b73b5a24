"""Compares two outputs of shape (batch, time, features) on the device that holds them."""

import contextlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnmask._arrays import Array, host_values, kind_of, library_of, target_of, to_host, wide_dtype
from attnmask._check.reach import Flags

Floats = NDArray[np.float64]
BLOCK_CELLS = 2**16


def is_float(x: Array) -> bool:
    return kind_of(target_of(x).xp, x.dtype) == "real floating"


def widened(x: Array) -> Array:
    """Half precision as float32, which every library can compute with and copy to the host."""
    xp = target_of(x).xp
    return xp.astype(x, wide_dtype(xp, x.dtype), copy=False) if is_float(x) else x


def exactly(x: Array) -> contextlib.AbstractContextManager[Any]:
    """For arithmetic on outputs, in which JAX must not round float64 to float32."""
    if library_of(x) == "jax" and x.dtype == np.float64:
        return sys.modules["jax"].enable_x64(True)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def nearby(x: Array) -> Array:
    """`x` as NumPy if that takes no copy, since NumPy compares several times faster than torch."""
    if library_of(x) == "torch" and (x := x.detach()).dtype == sys.modules["torch"].bfloat16:
        return x
    host = host_values(x)
    return x if host is None else host


def copied(x: Array) -> Array:
    """For an output that must last: a model may write each result to the same buffer."""
    return x if library_of(x) == "jax" else target_of(x).xp.asarray(x, copy=True)


def epsilon(x: Array) -> float:
    """The spacing of `x`'s dtype around 1, or 0 for integers."""
    xp = target_of(x).xp
    if kind_of(xp, x.dtype) in ("bool", "integral"):
        return 0.0
    is_bfloat16 = getattr(x.dtype, "itemsize", 4) == 2 and "bfloat16" in str(x.dtype)
    return 2.0**-7 if is_bfloat16 else float(xp.finfo(x.dtype).eps)


def differ(a: Array, b: Array) -> Flags:
    """Which tokens differ at all. Every probe pays for this, and clean ones for nothing else."""
    if isinstance(a, np.ndarray):
        return np.asarray(np.logical_or.reduce(a != b, -1))
    if library_of(a) == "torch" and a.is_cpu and a.dtype == b.dtype:  # bfloat16, as its bits
        return differ(*(out.view(sys.modules["torch"].int16).numpy() for out in (a, b)))
    with exactly(a):
        return to_host(target_of(a).xp.any(a != b, axis=-1))


def distance(a: Array, b: Array, among: Flags) -> Floats:
    """Each token's largest change, relative to the largest value of `a` among those that changed.

    Constant cells, such as the -1e9 of a banned token, thus do not set the scale. A cell that is
    NaN in `a` shows nothing; any other change to or from a non-finite value is NaN. Tokens that
    are not `among` those given count as unchanged.
    """
    peaks = np.zeros((2, *among.shape))
    with exactly(a):
        if isinstance(a, np.ndarray):  # in pieces that stay in the processor's cache
            tokens, step = np.nonzero(among), max(1, BLOCK_CELLS // a.shape[-1])
            for start in range(0, len(tokens[0]), step):
                rows, times = (index[start : start + step] for index in tokens)
                peaks[:, rows, times] = _peaks(a[rows, times], b[rows, times])
        else:
            peaks[:, among] = np.array(_peaks(a, b))[:, among]
    size = peaks[0] / (peaks[1].max() or np.nan_to_num(peaks[0]).max() or 1.0)
    # float32 cannot tell all large integers apart.
    return np.asarray(size if epsilon(a) else np.maximum(size, 1e-7 * (among & differ(a, b))))


def _peaks(a: Array, b: Array) -> tuple[Floats, Floats]:
    """Along the last axis: the largest change, and the largest value of `a` that changed."""
    xp = target_of(a).xp

    def peak(cells: Array) -> Floats:
        return np.array(to_host(xp.max(cells, axis=-1)), np.float64)

    a, b = (widened(out) if epsilon(out) else xp.astype(out, xp.float32) for out in (a, b))
    size = peak(moves := xp.abs(a - b))
    if not np.isfinite(size).all():
        size = peak(moves := xp.where((a != b) & (a == a), moves, 0.0))
        size[np.isinf(size)] = np.nan
        a = xp.where(xp.isfinite(a) & xp.isfinite(moves), a, 0.0)
    moved = moves > 0
    return size, peak(xp.abs(a) if xp.all(moved) else xp.abs(a) * xp.astype(moved, moves.dtype))


def unreadable(out: Array) -> Flags:
    """Tokens with a NaN, or with nothing finite. Some -inf among logits is usual."""
    if not is_float(out):
        return np.zeros(out.shape[:2], bool)
    xp = target_of(out).xp
    with exactly(out):
        high = to_host(widened(xp.max(out, axis=-1)))
        low = high if np.isfinite(high).all() else to_host(widened(xp.min(out, axis=-1)))
    return np.asarray(np.isnan(high) | (np.isinf(high) & (high == low)))


def direction(a: Array, b: Array, row: int) -> NDArray[np.int8]:
    """For each cell of one row: 1 if it rose from `a` to `b`, -1 if it fell, else 0."""
    with exactly(a):
        before, after = (to_host(widened(out[row, ...])).real for out in (a, b))
    return np.asarray((after > before).astype(np.int8) - (after < before))
