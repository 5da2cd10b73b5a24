"""Large eager results on a CPU, made by the NumPy engine in memory that JAX then adopts.

XLA's allocator does not ask for huge pages, so there page faults cost more than the masking.
"""

import math
from typing import Any

import jax
import numpy as np

from attnmask._arrays import HOST, Array, bits_of
from attnmask._backends import on_numpy
from attnmask._backends.drawing import draw
from attnmask._layout.grid import Grid

_ALIGNMENT = 64  # JAX copies anything less
_LARGE = 32 << 20  # bytes; below this, the allocator reuses its pages


def _serves(x: Array, grid: Grid) -> bool:
    """Whether nothing is being traced, and `x` and the mask are in this process's memory."""
    if any(isinstance(y, jax.core.Tracer) for y in (x, jax.numpy.zeros(()))):
        return False
    return grid.on_host and isinstance(x.device, jax.Device) and x.device.platform == "cpu"


def _empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _adopt(values: np.ndarray, like: Array) -> Array:
    with jax.default_device(like.device):
        return jax.device_put(values, like.sharding if like.committed else None, may_alias=True)


def build(grid: Grid, place: Any, dtype: Any, fill: float | None) -> Array:
    """The cells, or with a `fill` the bias; None if this is not the way to make them."""
    if not grid.static or isinstance(place, jax.NamedSharding):
        return None
    if math.prod(grid.shape) * dtype.itemsize < _LARGE:
        return None
    like = jax.numpy.zeros((), device=place)
    if not _serves(like, grid):
        return None
    out = _empty(grid.shape, dtype)
    if fill is None:
        draw(out, grid, HOST)
    else:
        bits = bits_of(fill, dtype)
        draw(out.view(bits.dtype), grid, HOST, bits)
    return _adopt(out, like)


def apply(scores: Array, grid: Grid, fill: float) -> Array:
    """The masked scores, or None if this is not the way to make them."""
    if isinstance(scores, jax.core.Tracer) or scores.nbytes < _LARGE:
        return None
    if not _serves(scores, grid):
        return None
    out = _empty(scores.shape, scores.dtype)
    return _adopt(on_numpy.apply(np.asarray(scores), grid, fill, out), scores)
