"""Puts a model's state and the random state back."""

import contextlib
import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from attnmask._arrays import library_of
from attnmask._check.buffers import Restore, numbers, writable
from attnmask._check.contents import Contents, held_by, is_a, is_object

Rewind = Callable[[], Any]


class State:
    """How the model, its other arguments and all generators stood when this was made."""

    def __init__(self, contents: Contents) -> None:
        tables = [vars(module) for module in contents.torch_modules]
        attributes = [value for table in tables for value in table.values()]
        groups = [value for value in attributes if isinstance(value, (dict, list))]
        for root in contents.nnx_roots:
            tables += [vars(module) for _, module in sys.modules["flax.nnx"].iter_modules(root)]
        containers = [
            value
            for value in (*tables, *groups, *contents.arguments)
            if isinstance(value, (dict, list))
        ]
        # Of a model outside any framework only the arrays count: the rest may be anything.
        layers = [vars(value) for value in contents.found if _is_plain_layer(value)]
        values = [*attributes, *(item for group in groups if group for item in held_by(group))]
        values += [item for value in attributes if type(value) is tuple for item in value]
        values += contents.arguments
        of_layers = [value for table in layers for value in table.values()]
        self._generators = [*_global_generators(), *_own_generators(values + contents.found)]
        self._bindings = [_containers(containers), *map(_array_attributes, layers)]
        self._numbers = [
            *map(numbers, writable(contents.torch_modules, values, of_layers)),
            *map(_nnx_variables, contents.nnx_roots),
        ]

    def rewind(self) -> None:
        """The generators alone."""
        for step in self._generators:
            step()

    def rebind(self) -> bool:
        """Attributes and the items of containers. Returns whether any had changed."""
        return sum(step() for step in self._bindings) > 0

    def restore(self) -> bool:
        """Everything. Returns whether more than a generator had changed."""
        self.rewind()
        return self.rebind() + sum(step() for step in self._numbers) > 0


def _is_plain_layer(value: Any) -> bool:
    is_layer = callable(value) or hasattr(type(value), "forward")
    return is_layer and is_object(value) and not is_a(value, "torch.nn", "Module")


def _global_generators() -> Iterator[Rewind]:
    yield functools.partial(random.setstate, random.getstate())
    state: Any = np.random.get_state(legacy=False)
    if "key" in state["state"]:  # NumPy reads a list ten times faster than an array
        state["state"]["key"] = state["state"]["key"].tolist()
    yield functools.partial(np.random.set_state, state)
    if torch := sys.modules.get("torch"):
        yield functools.partial(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            yield functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            yield functools.partial(torch.mps.set_rng_state, torch.mps.get_rng_state())


def _own_generators(values: list[Any]) -> Iterator[Rewind]:
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, random.Random, torch and torch.Generator)
    for value in [value for value in values if type(value) in kinds]:
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            yield functools.partial(setattr, bits, "state", bits.state)
        elif isinstance(value, random.Random):
            yield functools.partial(value.setstate, value.getstate())
        else:
            yield functools.partial(value.set_state, value.get_state())


@contextlib.contextmanager
def cupy_generator(cupy: Any) -> Iterator[None]:
    """CuPy's generator cannot be rewound, so a seeded one stands in for it."""
    own = cupy.random.get_random_state()
    cupy.random.set_random_state(cupy.random.RandomState(0))
    try:
        yield
    finally:
        cupy.random.set_random_state(own)


def _same(now: Any, then: Any) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _containers(containers: list[Any]) -> Restore:
    """A module has a dozen empty dicts for its hooks, so those take a shorter way."""
    empty = [live for live in containers if not live]
    filled: list[tuple[Any, Any]] = [
        (live, dict(live) if isinstance(live, dict) else [*live]) for live in containers if live
    ]

    def restore() -> bool:
        changed = any(empty)
        for live in filter(None, empty):
            live.clear()
        for live, saved in filled:
            is_dict = isinstance(live, dict)
            if not (_same(live.values(), saved.values()) if is_dict else _same(live, saved)):
                changed = True
                live.clear()
                (live.update if is_dict else live.extend)(saved)
        return changed

    return restore


def _array_attributes(table: dict[str, Any]) -> Restore:
    saved = {name: value for name, value in table.items() if library_of(value)}

    def restore() -> bool:
        changed = not _same([*map(table.get, saved)], saved.values())
        table.update(saved)
        return changed

    return restore


def _nnx_variables(module: Any) -> Restore:
    nnx = sys.modules["flax.nnx"]
    saved = nnx.clone(nnx.state(module))

    def restore() -> bool:
        leaves = sys.modules["jax"].tree.leaves
        changed = not _same(leaves(nnx.state(module)), leaves(saved))
        nnx.update(module, saved)
        return changed

    return restore
