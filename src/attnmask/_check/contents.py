"""Finds what a callable is made of: modules, generators and other objects that hold state."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

SEARCH_DEPTH = 5
SEARCH_WIDTH = 256


def is_a(value: Any, library: str, name: str) -> bool:
    """`isinstance` that imports nothing: an instance exists only once its library is loaded."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_object(value: Any) -> bool:
    """Whether `value` is an instance with attributes, and no logger, file or the like."""
    package = type(value).__module__.partition(".")[0]
    is_instance = isinstance(getattr(value, "__dict__", None), dict)
    return is_instance and package not in sys.stdlib_module_names


def held_by(value: Any) -> Iterable[Any]:
    """The items of a container, or the attributes of an object."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return itertools.islice(items, SEARCH_WIDTH)
    return [vars(value)] if is_object(value) else []


def used_by(value: Any) -> Iterator[Any]:
    """What `value` holds, and what its code refers to."""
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
    elif isinstance(value, list | tuple | dict):
        yield from held_by(value)
    elif not inspect.ismodule(value) and not inspect.isclass(value):
        yield from getattr(value, "__dict__", {}).values()
        if callable(value) and inspect.isfunction(type(value).__call__):
            yield type(value).__call__


def walk(starts: Iterable[Any], inside: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`starts` and what lies `inside` them, short of entering a torch or Flax NNX module."""
    seen: dict[int, Any] = {}
    level = starts
    for _ in range(SEARCH_DEPTH + 1):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen |= fresh
        level = [
            item
            for value in fresh.values()
            if not is_a(value, "torch.nn", "Module") and not is_a(value, "flax.nnx", "Module")
            for item in inside(value)
        ]
    return list(seen.values())


class Contents:
    """What a model and its other arguments are, wrap or refer to."""

    def __init__(self, model: Any, *arguments: Any) -> None:
        found = walk([model, *arguments], used_by)
        modules = [value for value in found if is_a(value, "torch.nn", "Module")]
        inner = {id(sub) for root in modules for sub in root.modules() if sub is not root}
        self.torch_roots = [root for root in modules if id(root) not in inner]
        self.torch_modules = [module for root in self.torch_roots for module in root.modules()]
        self.nnx_roots = [value for value in found if is_a(value, "flax.nnx", "Module")]
        self.found = found
        caches = [value for value in found if is_a(value, "transformers.cache_utils", "Cache")]
        self.arguments = walk([*arguments, *caches], held_by)
