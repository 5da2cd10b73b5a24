"""Saves the numbers in arrays that a forward pass may write to."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from attnmask._arrays import Array
from attnmask._check.contents import is_a

Restore = Callable[[], bool]  # puts something back, and says whether it had changed
COPIED_PARAMETER_BYTES = 2**24


def writable(modules: list[Any], held: list[Any], of_layers: list[Any]) -> list[Array]:
    """Of what torch modules and arguments hold, and plain layers, the arrays to save."""
    torch = sys.modules.get("torch")
    if torch and any(map(torch.nn.parameter.is_lazy, _arrays(held))):
        raise ValueError(
            "model has lazy parameters, which a check would fill in: call it once first"
        )
    arrays: list[Array] = []
    weights = [*filter(_is_dense, _arrays(of_layers))]
    for array in filter(_is_dense, _arrays(held)):
        is_buffer = is_a(array, "torch", "Tensor") and not is_a(array, "torch.nn", "Parameter")
        (arrays if is_buffer else weights).append(array)
    # An embedding with `max_norm` rescales its own weight.
    arrays += [p for module in modules if vars(module).get("max_norm") for p in module.parameters()]
    # Weights that a forward pass rewrites (codebooks, data-dependent scales) are small ones.
    room = COPIED_PARAMETER_BYTES
    for weight in sorted(weights, key=operator.attrgetter("nbytes")):
        if (room := room - weight.nbytes) >= 0:
            arrays.append(weight)
    return list({id(array): array for array in arrays}.values())


def _arrays(values: list[Any]) -> list[Array]:
    kinds = (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray))
    return [value for value in values if isinstance(value, kinds)]


def _is_dense(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not array.dtype.hasobject
    return (
        array.layout == sys.modules["torch"].strided and not array.is_meta and not array.is_nested
    )


def numbers(array: Array) -> Restore:
    if isinstance(array, np.ndarray):
        return _host_numbers(array)
    storage = array.data  # writes through `.data` do not invalidate a pending backward pass
    try:
        refill = _host_numbers(storage.numpy())  # which compares several times faster
    except (TypeError, RuntimeError):  # another device, or a dtype that NumPy lacks
        refill = _device_numbers(storage)

    def restore() -> bool:
        if moved := array.data_ptr() != storage.data_ptr():
            array.data = storage
        return refill() or moved

    return restore


def _host_numbers(array: np.ndarray) -> Restore:
    saved = array.copy()

    def restore() -> bool:
        if changed := not (array == saved).all() and array.tobytes() != saved.tobytes():  # NaN
            array[...] = saved
        return changed

    return restore


def _device_numbers(tensor: Array) -> Restore:
    saved = tensor.clone()

    def restore() -> bool:
        if changed := not tensor.equal(saved) and not tensor.allclose(saved, 0, 0, equal_nan=True):
            tensor.copy_(saved)
        return changed

    return restore
