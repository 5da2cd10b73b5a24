"""Values on the host: arrays as NumPy, and NumPy as tensors."""

import sys
from typing import Any

import numpy as np

from attnmask._arrays.libraries import Array, library_of
from attnmask._arrays.tracing import compiling, is_plain_tensor, is_tracer


def lasting_tensor(array: np.ndarray) -> Array:
    """A tensor on `array` that may be kept: autograd refuses any made in inference mode."""
    torch = sys.modules["torch"]
    if not torch.is_inference_mode_enabled():
        return torch.from_numpy(array)
    with torch.inference_mode(False):
        return torch.from_numpy(array)


def host_values(x: Any) -> np.ndarray | None:
    """`x` as NumPy, maybe sharing its memory; None if it is traced or on an accelerator."""
    library = library_of(x)
    if compiling():
        return None
    if library == "torch":
        x = x.resolve_neg() if x.is_neg() else x
        if not (x.is_cpu and is_plain_tensor(x)):
            return None
        wide = x.float() if x.dtype is sys.modules["torch"].bfloat16 else x
        return (wide.detach() if wide.requires_grad else wide).numpy()  # type: ignore[no-any-return]
    if library == "jax":
        local = not is_tracer(x) and x.is_fully_addressable
        return np.asarray(x) if local and all(d.platform == "cpu" for d in x.devices()) else None
    if library in ("", "numpy", "dask"):
        return np.asarray(x)
    try:
        return np.asarray(x)
    except (TypeError, RuntimeError, ValueError):  # how libraries refuse an implicit transfer
        return None


def to_host(x: Array) -> np.ndarray:
    """`x` as NumPy, copied from its device if need be. For pictures and reports, not operations."""
    library = library_of(x)
    if library in ("torch", "cupy"):
        x = x.cpu() if library == "torch" else x.get()
    elif library not in ("", "numpy", "jax", "dask"):
        x = x.to_device(x.__array_namespace__().__array_namespace_info__().default_device())
    values = host_values(x)
    return np.asarray(x) if values is None else values


def extremes(x: np.ndarray) -> tuple[Any, Any]:
    """`min` and `max` as Python numbers, with far less overhead. Zeros if `x` is empty."""
    return (x.item(x.argmin()), x.item(x.argmax())) if x.size else (0, 0)
