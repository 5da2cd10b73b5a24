"""What differs between array libraries, found without importing any that the caller has not."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any
P = ParamSpec("P")
R = TypeVar("R")

_KINDS = {"b": "bool", "i": "integral", "u": "integral", "f": "real floating"}


def compiling() -> bool:
    """Whether `torch.compile` is tracing this code, so that NumPy and caches must be left alone."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def memoized(function: Callable[P, R]) -> Callable[P, R]:
    """A small LRU cache that `torch.compile` neither sees nor warns about."""
    cached: Any = functools.lru_cache(maxsize=128)(function)

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (function if compiling() else cached)(*args, **kwargs)

    return call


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


def capturing(target: Target) -> bool:
    """Whether work for the target is being recorded into a CUDA graph."""
    if target.library == "cupy":
        return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())
    if target.library != "torch" or not str(target.device).startswith("cuda"):
        return False
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def is_traced() -> bool:
    """Whether something traces or transforms torch's operations, and so must see them all."""
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_plain_tensor(*tensors: Array) -> bool:
    """Whether torch tensors are no subclasses, and nothing traces or transforms what they do."""
    if is_traced():
        return False
    torch = sys.modules["torch"]
    for x in tensors:
        if type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
            return False
    return True


def is_tracer(x: object) -> bool:
    """Whether `x` stands for an array in a JAX transformation."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.core.Tracer)


def is_dtensor(x: object) -> bool:
    """Whether `x` is a torch tensor that is distributed over a mesh of processes."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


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


def extremes(x: np.ndarray) -> tuple[Any, Any]:
    """`min` and `max` as Python numbers, with far less overhead. Zeros if `x` is empty."""
    return (x.item(x.argmin()), x.item(x.argmax())) if x.size else (0, 0)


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


def running_sum(xp: Any, x: Array) -> Array:
    """Cumulative sums along the last axis. array-api-compat's own warns under `torch.compile`."""
    return x.cumsum(-1) if library_of(x) in ("numpy", "torch") else xp.cumulative_sum(x, axis=-1)


def constant(x: Array) -> Array:
    """`x`, cut off from gradients."""
    library = library_of(x)
    if library == "jax":
        return sys.modules["jax"].lax.stop_gradient(x)
    return x.detach() if library == "torch" else x


def unsharded(x: Array) -> Array:
    """`x` whole on every device, if it is sharded over an Explicit JAX mesh, which bars gathers."""
    jax = sys.modules.get("jax")
    if jax is None or library_of(x) != "jax" or not any(jax.typeof(x).sharding.spec):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P()))
