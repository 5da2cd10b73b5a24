"""Finds the modules behind a callable, and puts their state and the random state back."""

import contextlib
import functools
import inspect
import itertools
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Restore = Callable[[], bool]  # puts something back, and says whether it had changed
SEARCH_DEPTH = 5
SEARCH_WIDTH = 256
COPIED_PARAMETER_BYTES = 2**24


def _is(value: Any, library: str, name: str) -> bool:
    """`isinstance` that imports nothing: an instance exists only once its library is loaded."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _inside(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__self__, value.__func__)
    elif inspect.isfunction(value):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that is not bound yet
                yield cell.cell_contents
        yield from map(value.__globals__.get, value.__code__.co_names)
        yield from (value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, list | tuple):
        yield from itertools.islice(value, SEARCH_WIDTH)  # a Mask is a tuple without slices
    elif isinstance(value, dict):
        yield from list(value.values())[:SEARCH_WIDTH]
    elif not inspect.ismodule(value) and not inspect.isclass(value):
        yield from getattr(value, "__dict__", {}).values()
        if callable(value) and inspect.isfunction(type(value).__call__):
            yield type(value).__call__


def find_modules(*starts: Any) -> tuple[list[Any], list[Any]]:
    """The outermost torch modules and Flax NNX modules that `starts` are, wrap or refer to."""
    torch_modules, nnx_modules, level = [], [], list(starts)
    seen: dict[int, Any] = {}
    for _ in range(SEARCH_DEPTH + 1):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen |= fresh
        level = []
        for value in fresh.values():
            if _is(value, "torch.nn", "Module"):
                torch_modules.append(value)
            elif _is(value, "flax.nnx", "Module"):
                nnx_modules.append(value)
            else:
                level += _inside(value)
    inner = {id(sub) for root in torch_modules for sub in root.modules() if sub is not root}
    return [root for root in torch_modules if id(root) not in inner], nnx_modules


def random_state() -> Callable[[], None]:
    """Returns a function that rewinds the global generators to where they are now."""
    steps: list[tuple[Callable[[Any], Any], Any]] = [
        (random.setstate, random.getstate()),
        (np.random.set_state, np.random.get_state(legacy=False)),
    ]
    if torch := sys.modules.get("torch"):
        steps.append((torch.set_rng_state, torch.get_rng_state()))
        if torch.cuda.is_initialized():
            steps.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        if torch.backends.mps.is_available():
            steps.append((torch.mps.set_rng_state, torch.mps.get_rng_state()))

    def rewind() -> None:
        for put, state in steps:
            put(state)

    return rewind


@contextlib.contextmanager
def cupy_generator(cupy: Any) -> Iterator[None]:
    """CuPy's generator cannot be rewound, so a seeded one stands in for it."""
    own = cupy.random.get_random_state()
    cupy.random.set_random_state(cupy.random.RandomState(0))
    try:
        yield
    finally:
        cupy.random.set_random_state(own)


def model_state(torch_modules: list[Any], nnx_modules: list[Any]) -> tuple[Restore, Restore]:
    """Functions that make the modules what they are now: their attributes, and their numbers."""
    modules = [module for root in torch_modules for module in root.modules()]
    held = [value for module in modules for value in (vars(module), *vars(module).values())]
    attributes = [_container(value) for value in held if isinstance(value, dict | list)]
    numbers = [_contents(tensor) for root in torch_modules for tensor in _writable(root)]
    return _together(attributes), _together([*numbers, *map(_nnx_variables, nnx_modules)])


def _together(steps: list[Restore]) -> Restore:
    return lambda: sum(step() for step in steps) > 0


def _nnx_variables(module: Any) -> Restore:
    nnx = sys.modules["flax.nnx"]
    saved = nnx.clone(nnx.state(module))

    def restore() -> bool:
        leaves = sys.modules["jax"].tree.leaves
        changed = not _same(leaves(nnx.state(module)), leaves(saved))
        nnx.update(module, saved)
        return changed

    return restore


def _writable(root: Any) -> list[Any]:
    """The tensors of a torch module that a forward pass may write to."""
    torch = sys.modules["torch"]
    tensors: dict[int, Any] = {}
    for module in root.modules():
        groups = [
            value for value in vars(module).values() if isinstance(value, dict | list | tuple)
        ]
        for value in itertools.chain(vars(module).values(), *map(_inside, groups)):
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                tensors[id(value)] = value  # buffers are among these
        if getattr(module, "max_norm", None):  # such an embedding rescales its own weight
            tensors |= {id(value): value for value in module.parameters()}
    if any(map(torch.nn.parameter.is_lazy, [*root.parameters(), *tensors.values()])):
        raise ValueError(
            "model has lazy parameters, which a check would fill in: call it once first"
        )
    # Parameters that a forward pass rewrites (codebooks, data-dependent scales) are small ones.
    room = COPIED_PARAMETER_BYTES
    for parameter in sorted(root.parameters(), key=torch.numel):
        if (room := room - parameter.numel() * parameter.element_size()) >= 0:
            tensors[id(parameter)] = parameter
    return [t for t in tensors.values() if t.layout == torch.strided and not t.is_meta]


def _same(now: Any, then: Any) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _container(live: Any) -> Restore:
    is_dict = isinstance(live, dict)
    saved: Any = dict(live) if is_dict else list(live)
    now, then = (live.values(), saved.values()) if is_dict else (live, saved)

    def restore() -> bool:
        if changed := bool(live or saved) and not _same(now, then):
            live.clear()
            (live.update if is_dict else live.extend)(saved)
        return changed

    return restore


def _contents(tensor: Any) -> Restore:
    storage = tensor.data  # writes through `.data` do not invalidate a pending backward pass
    saved = storage.clone()

    def restore() -> bool:
        if changed := not tensor.data.equal(saved):
            tensor.data = storage.copy_(saved)
        return changed

    return restore
