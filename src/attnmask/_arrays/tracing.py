"""Whether a compiler, a transformation or a mesh stands between this code and the values."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from attnmask._arrays.libraries import Array, Target, library_of

P = ParamSpec("P")
R = TypeVar("R")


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


def is_plain_tensor(*tensors: Array, negated: bool = False) -> bool:
    """Whether torch tensors are just their memory, and nothing traces or transforms what they do.

    A subclass is not. Nor, unless `negated` allows it, is a view that negates lazily, as
    `z.conj().imag` does. None passes.
    """
    if is_traced():
        return False
    torch = sys.modules["torch"]
    for x in tensors:
        if x is None:
            continue
        if type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
            return False
        if x.is_neg() and not negated:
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
