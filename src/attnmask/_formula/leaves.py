"""Leaves: the ids, lengths, offsets and positions that a formula refers to by index.

A leaf is None, a Python int, a `Host` array, or an array that is traced or on an accelerator.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnmask._arrays import (
    Array,
    compiling,
    extremes,
    host_values,
    is_dtensor,
    kind_in,
    lasting_tensor,
    library_of,
    target_of,
)

Leaf: TypeAlias = Any

# Positions stay below this, so that a position plus a size fits JAX's 32-bit integers.
LIMIT = 2**30


class _Fence:
    """Not a constant to torch.compile, whose search for constants stops here, short of NumPy."""


_FENCE = {_Fence(): None}  # an empty pytree to JAX


class _Values(NamedTuple):
    fence: object
    values: Array


class Host(_Values):
    """A private NumPy array. Being a named tuple, it lets `jax.jit` swap in a tracer."""

    token: object = None  # stands for the contents in cache keys
    tensor: Array  # the same memory: torch.compile fails on NumPy under inference_mode

    def __reduce__(self) -> tuple[Callable[..., Leaf], tuple[Any, ...]]:
        return (freeze, (self.values,))


def freeze(array: Array) -> Leaf:
    """A leaf that keeps today's contents of `array`, whatever the caller does to it later."""
    library = "numpy" if type(array) is np.ndarray else library_of(array)
    if library == "jax":
        return array
    if library == "torch":
        return array.detach().clone()
    if library != "numpy":
        _, xp, device = target_of(array)
        return xp.asarray(array, copy=True, device=device)
    if array.dtype.kind == "b":  # any byte but 0 is True, and cells are joined as bytes
        values = np.not_equal(array.view(np.uint8), 0, order="C")
    else:
        values = np.array(array, array.dtype.newbyteorder("="), order="C")  # torch takes no other
    leaf = Host(_FENCE, values)
    leaf.token = object()
    if sys.modules.get("torch") is not None:
        leaf.tensor = lasting_tensor(values)
    values.setflags(write=False)
    return leaf


def thaw(leaf: Leaf) -> Any:
    """The int or array in a leaf: NumPy wherever its values can be read."""
    if leaf is None or isinstance(leaf, int):
        return leaf
    if compiling():
        if not isinstance(leaf, Host):
            return leaf
        made = hasattr(leaf, "tensor")  # not if torch was imported after the mask was built
        return leaf.tensor if made else sys.modules["torch"].as_tensor(leaf.values)
    array = leaf.values if isinstance(leaf, Host) else leaf
    if type(array) is np.ndarray:
        return array
    values = host_values(array) if library_of(array) else None
    return array if values is None else values


def thaw_all(leaves: tuple[Leaf, ...]) -> list[Any]:
    """`thaw` of each leaf, with no call for the usual ones."""
    if compiling():
        return [thaw(leaf) for leaf in leaves]
    return [
        None if x is None else x.values if type(x) is Host and x.token else thaw(x) for x in leaves
    ]


def is_symbolic(size: object) -> bool:
    """Whether `size` is a dynamic length of `torch.export` or `jax.export`."""
    return type(size).__name__ in ("SymInt", "_DimExpr")


def whole_number(name: str, value: Any, least: int, hint: str = "") -> int:
    """Check a size or a length. A compiler's dynamic length stays dynamic."""
    if type(value) is not int and not is_symbolic(value):
        try:
            if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(
                f"{name} must be an integer, got {type(value).__name__} {value!r}; "
                "pass a Python int, such as an entry of .shape"
            ) from None
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}{hint}")
    return value  # type: ignore[no-any-return]


def read_array(name: str, data: Any) -> Array:
    """A user's list or array: as NumPy if its values can be read, otherwise as it came."""
    if type(data) is np.ndarray and not compiling():
        return data
    if is_dtensor(data):
        raise TypeError(
            f"{name} is a DTensor, but a mask's data covers the whole sequence and batch on every "
            "process; pass its full_tensor()"
        )
    if compiling():
        return sys.modules["torch"].as_tensor(data)
    try:
        values = host_values(data)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; pad them to one") from error
    if values is not None and values.size == 0 and not library_of(data):
        return values.astype(np.int32)
    return data if values is None else values


def read_integers(name: str, data: Any, ndims: tuple[int, ...], shape: str) -> Array:
    """`read_array` for integers with one of the given numbers of axes."""
    array = read_array(name, data)
    if kind_in(array) != "integral":
        raise TypeError(
            f"{name} must hold integers, got {array.dtype}; cast it to an integer dtype"
        )
    return with_axes(name, array, ndims, shape)


def with_axes(name: str, array: Array, ndims: tuple[int, ...], shape: str) -> Array:
    """`array`, checked to have one of the given numbers of axes."""
    if array.ndim not in ndims:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(array.shape)}")
    return array


def in_range(name: str, array: Array, least: int = -LIMIT) -> Array:
    """Check that host integers can be positions, and narrow them to 32 bits."""
    if not isinstance(array, np.ndarray):
        return array
    low, high = extremes(array)
    if low < least or high >= LIMIT:
        raise ValueError(
            f"{name} must be at least {least} and below 2**30, got values from {low} to {high}"
        )
    return array.astype(np.int32, copy=False)


def row_leaf(name: str, value: Any) -> Leaf:
    """A leaf for a count or position that is one integer, or one per batch row."""
    if not isinstance(value, bool) and (isinstance(value, int) or is_symbolic(value)):
        if value < 0 or (not compiling() and type(value) is int and value >= LIMIT):
            raise ValueError(f"{name} must be at least 0 and below 2**30, got {value}")
        return value
    array = in_range(name, read_integers(name, value, (0, 1), "() or (batch,)"), 0)
    return int(array) if isinstance(array, np.ndarray) and array.ndim == 0 else freeze(array)


def same_leaf(a: Leaf, b: Leaf) -> bool:
    """Whether two leaves are known to be equal, without reading a device."""
    if a is b:
        return True
    a, b = thaw(a), thaw(b)
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    host = (int, np.ndarray)  # `jax.jit` returns an int as an array
    return isinstance(a, host) and isinstance(b, host) and np.array_equal(a, b)
