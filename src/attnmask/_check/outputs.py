"""Picks the per-token array out of whatever a model returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from attnmask._arrays import Array, library_of

Path = tuple[Any, ...]  # the keys, indices and attributes that lead to an array in a result
MAIN_OUTPUTS = ("logits", "last_hidden_state")


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Array]]:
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


def part(value: Any, name: Any) -> Any:
    """One step of a path: an item or an attribute."""
    is_attribute = isinstance(name, str) and not isinstance(value, Mapping)
    return getattr(value, name) if is_attribute else value[name]


def leading_axes(ndim: int, time_axis: int, batched: bool) -> tuple[int, ...]:
    """(batch axis, time axis), or the time axis alone. The batch is the first axis left over."""
    time_axis %= ndim
    return (int(time_axis == 0), time_axis) if batched else (time_axis,)


def per_token(result: Any, sizes: tuple[int, ...], time_axis: int) -> list[Path]:
    """Paths of the arrays in `result` whose batch and time axes have `sizes`, the best first."""

    def fits(array: Any) -> bool:
        if array.ndim < len(sizes) or not -array.ndim <= time_axis < array.ndim:
            return False
        axes = leading_axes(array.ndim, time_axis, batched=len(sizes) == 2)
        return tuple(array.shape[axis] for axis in axes) == sizes

    found = dict(leaves(result))
    if paths := [path for path, array in found.items() if fits(array)]:
        return sorted(paths, key=lambda p: (not is_main(p), found[p].ndim == len(sizes)))
    shapes = ", ".join(str(tuple(array.shape)) for array in found.values())
    rows = f" and {sizes[0]} batch rows" if len(sizes) == 2 else ""
    raise ValueError(
        f"model must return an array with one entry per token ({sizes[-1]} along axis {time_axis}"
        f"{rows}), but returned {f'shapes {shapes}' if found else type(result).__name__}. Set "
        "time_axis=, output_time_axis= or batched=False, or wrap the model in a function that "
        "returns its per-token output."
    )


def companions(arrays: dict[Path, Array], time_axis: int, shorter: Callable[[], Any]) -> list[Path]:
    """The first of `arrays`, and unless its name settles it, the others with an entry per token.

    A final state rightly depends on every token, and may fit by chance; so do scores before
    masking. The result for an input that is one token `shorter` tells them from a second head.
    """
    (best, first), *rest = arrays.items()
    others = {path: array for path, array in rest if array.dtype == first.dtype}
    if not others or is_main(best):
        return [best]
    length = first.shape[time_axis]
    try:
        shapes = {path: tuple(array.shape) for path, array in leaves(shorter())}
    except Exception:  # the model takes one length only
        alike = [path for path, array in others.items() if array.shape == first.shape]
        return [best, *alike] if tuple(first.shape).count(length) == 1 else [best]

    def follows(path: Path) -> bool:
        shape = list(others[path].shape)
        shape[time_axis] -= 1
        return shapes.get(path) == tuple(shape)

    return [best, *filter(follows, others)]


def is_main(path: Path) -> bool:
    return bool(path) and path[-1] in MAIN_OUTPUTS
