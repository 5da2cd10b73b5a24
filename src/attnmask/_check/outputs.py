"""Picks the per-token array out of whatever a model returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from attnmask._arrays import library_of

MAIN_OUTPUTS = ("logits", "last_hidden_state")


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The arrays in nested tuples, lists, dicts and dataclasses, each with its path."""
    items: Any = ()
    if library_of(value):
        yield path, value
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        items = ((name, getattr(value, name)) for name in MAIN_OUTPUTS if hasattr(value, name))
    for name, item in items:
        yield from leaves(item, (*path, name))


def leading_axes(ndim: int, time_axis: int, batched: bool) -> tuple[int, ...]:
    """(batch axis, time axis), or the time axis alone. The batch is the first axis left over."""
    time_axis %= ndim
    return (int(time_axis == 0), time_axis) if batched else (time_axis,)


def per_token(result: Any, sizes: tuple[int, ...], time_axis: int) -> list[tuple[Any, ...]]:
    """Paths of the arrays in `result` whose batch and time axes have `sizes`, the best first.

    Only the best is watched: a final state or pooled vector rightly depends on every token, and
    may have the same shape by chance.
    """

    def fits(array: Any) -> bool:
        if array.ndim < len(sizes) or not -array.ndim <= time_axis < array.ndim:
            return False
        axes = leading_axes(array.ndim, time_axis, batched=len(sizes) == 2)
        return tuple(array.shape[axis] for axis in axes) == sizes

    found = dict(leaves(result))
    if paths := [path for path, array in found.items() if fits(array)]:
        return sorted(
            paths, key=lambda p: (not set(p[-1:]) & {*MAIN_OUTPUTS}, found[p].ndim == len(sizes))
        )
    shapes = ", ".join(str(tuple(array.shape)) for array in found.values())
    rows = f" and {sizes[0]} batch rows" if len(sizes) == 2 else ""
    raise ValueError(
        f"model must return an array with one entry per token ({sizes[-1]} along axis {time_axis}"
        f"{rows}), but returned {f'shapes {shapes}' if found else type(result).__name__}. Set "
        "time_axis=, output_time_axis= or batched=False, or wrap the model in a function that "
        "returns its per-token output."
    )
