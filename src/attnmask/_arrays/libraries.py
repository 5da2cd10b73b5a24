"""Which library and device an array belongs to, and where new arrays go."""

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any


def library_of(x: object) -> str:
    """The name of the library that `x` belongs to, or "" if it is no array."""
    if isinstance(x, np.ndarray):
        return "numpy"
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        return "torch"
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.Array):
        return "jax"
    if x is None or isinstance(x, (int, list, tuple)):
        return ""
    root = type(x).__module__.partition(".")[0]
    if root in ("cupy", "dask") or hasattr(x, "__array_namespace__"):
        return root
    return ""


def namespace_named(library: str) -> Any:
    """The array API namespace of a library."""
    if library == "numpy":
        return np
    if library == "torch":
        import array_api_compat.torch

        return array_api_compat.torch
    wrapped = {"cupy": "array_api_compat.cupy", "dask": "array_api_compat.dask.array"}
    return importlib.import_module({**wrapped, "jax": "jax.numpy"}.get(library, library))


class Target(NamedTuple):
    """Where new arrays are made."""

    library: str
    xp: Any
    device: Any


HOST = Target("numpy", np, None)


def target_of(x: Array) -> Target:
    """An array's library and device. In JAX: none if traced or uncommitted, a mesh if sharded."""
    library = library_of(x)
    if library == "numpy":
        return HOST
    if library == "jax":
        jax = sys.modules["jax"]
        device = None if isinstance(x, jax.core.Tracer) or not x.committed else x.device
        if isinstance(device, jax.NamedSharding):
            device = jax.NamedSharding(device.mesh, jax.P())
        elif not isinstance(device, jax.Device):
            device = None
        return Target(library, jax.numpy, device)
    if library in ("torch", "cupy", "dask"):
        return Target(library, namespace_named(library), getattr(x, "device", None))
    return Target(library, x.__array_namespace__(), x.device)


def choose_target(like: Array, xp: Any, device: Any, default: Target = HOST) -> Target:
    """Resolve the `like=`, `xp=` and `device=` arguments of a function that makes an array."""
    target = default
    if xp is not None:
        if not isinstance(xp, ModuleType) and not hasattr(xp, "asarray"):
            raise TypeError(
                f"xp must be an array library such as torch or jax.numpy, got {type(xp).__name__}; "
                "to follow an array, pass it as like="
            )
        library = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
        if library != default.library:
            known = library in ("numpy", "torch", "jax", "cupy", "dask")
            target = Target(library, namespace_named(library) if known else xp, None)
    if like is not None:
        if not library_of(like):
            raise TypeError(
                f"like must be an array, got {type(like).__name__}; name a library with xp="
            )
        named, target = target, target_of(like)
        if xp is not None and named.library != target.library:
            raise TypeError(
                f"like is a {target.library} array but xp is {named.library}; pass only one of them"
            )
    if device is None:
        return target
    if target.library == "numpy" and device != "cpu":
        raise ValueError(f"NumPy has no device {device!r}; also pass xp=torch, jax.numpy or cupy")
    return Target(target.library, target.xp, device)


def entered(target: Target) -> contextlib.AbstractContextManager[Any]:
    """Make the target's device current. Only CuPy needs it: it ignores `device=` in places."""
    if target.library == "cupy" and target.device is not None:
        cuda = sys.modules["cupy"].cuda
        return cuda.Device(int(target.device))  # type: ignore[no-any-return]
    return contextlib.nullcontext()
