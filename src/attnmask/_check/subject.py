"""The model under test, as a repeatable function from host tokens to (batch, time, features)."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from attnmask._arrays import Array, entered, target_of, to_host
from attnmask._check.calling import keywords
from attnmask._check.compare import copied, exactly, nearby, widened
from attnmask._check.contents import Contents
from attnmask._check.options import Options
from attnmask._check.outputs import Path, companions, leading_axes, part, per_token
from attnmask._check.state import State, cupy_generator
from attnmask._check.values import Values


class Subject:
    """Within `checking`, every `run` starts from the same `state`."""

    def __init__(self, model: Callable[..., Any], x: Array, options: Options) -> None:
        self.model, self.like, self.options = model, x, options
        self.target = target_of(x)
        self._axes = leading_axes(x.ndim, options.time_axis, options.batched)
        self._front = tuple(range(len(self._axes)))  # where the checker keeps those axes
        host = np.moveaxis(to_host(widened(x)), self._axes, self._front)
        self._sizes = host.shape[: len(self._axes)]
        given = options.output_time_axis
        self._output_axis = options.time_axis if given is None else given
        self.x: Values = np.array(host if options.batched else host[None], order="C")
        self.input_name, self.kwargs = keywords(model, x, options)
        contents = Contents(model, *options.args, *options.kwargs.values())
        self.modules, self.state = contents.torch_roots, State(contents)
        self.uses_torch = bool(self.modules) or self.target.library == "torch"
        self.stateful = False  # restoring the model after each pass is paid for only if needed
        self.watched: list[Path] = []  # the arrays of the result that are compared
        self.unwatched: list[Path] = []  # others that may have an entry per token
        self.passes = 0

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """What holds for the whole check. The state is put back however that ends."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))  # large values are meant to overflow
            stack.enter_context(entered(self.target))
            if self.uses_torch:
                stack.enter_context(sys.modules["torch"].no_grad())
            stack.callback(self.state.restore)
            yield

    def run(
        self, values: Values, *within: AbstractContextManager[Any], dtype: Any = None, keep: bool
    ) -> Array:
        """One forward pass inside the contexts `within`, with the input as `dtype` if given.

        Without `keep`, the next pass may overwrite the output.
        """
        restores = self.stateful or not self.watched
        try:
            result = self._call(values, *within, dtype=dtype)
            paths = self.watched or per_token(result, self._sizes, self._output_axis)
            arrays = [nearby(functools.reduce(part, path, result)) for path in paths]
            if keep or restores:
                arrays = [*map(copied, arrays)]
            if not self.watched:
                arrays = self._choose(dict(zip(paths, arrays, strict=True)))
            return self._joined(arrays)
        finally:
            if restores:
                self.stateful |= self.state.restore()
            else:
                self.state.rewind()
                if within:  # an instrument, or a cache made under it, must not stay behind
                    self.state.rebind()

    def _call(self, values: Values, *within: AbstractContextManager[Any], dtype: Any = None) -> Any:
        self.passes += 1
        options = self.options
        if self.uses_torch:  # the last pass may have turned gradients on
            sys.modules["torch"].set_grad_enabled(False)
        if self.target.library == "cupy":
            within = (cupy_generator(sys.modules["cupy"]), *within)
        with _nested(within) if within else contextlib.nullcontext():
            x = self._as_input(values, self.like.dtype if dtype is None else dtype)
            if self.input_name is None:
                result = self.model(x, *options.args, **self.kwargs)
            else:
                result = self.model(*options.args, **self.kwargs, **{self.input_name: x})
        return result if options.output is None else options.select(result)

    def _as_input(self, values: Values, dtype: Any) -> Array:
        """A new array each time, because a model may write into its input or keep it."""
        host = values if self.options.batched else values[0]
        if self._axes != self._front:
            host = np.moveaxis(host, self._front, self._axes)
        library, xp, device = self.target
        if library == "jax":  # several times quicker than its `asarray`
            return sys.modules["jax"].device_put(host.astype(dtype, order="C"), device)
        return xp.asarray(host.copy(), dtype=dtype, device=device)

    def _choose(self, arrays: dict[Path, Array]) -> list[Array]:
        """Settle which of the first result's `arrays` to watch, and return those."""

        def shorter() -> Any:
            self.stateful |= self.state.restore()
            return self._call(self.x[:, :-1])

        self.watched = companions(arrays, self._output_axis, shorter)
        self.unwatched = [path for path in arrays if path not in self.watched]
        return [arrays[path] for path in self.watched]

    def _joined(self, arrays: list[Array]) -> Array:
        """The arrays side by side, as (batch, time, features)."""
        first = arrays[0]
        if len(arrays) == 1 and first.ndim == 3 and self._output_axis == 1 and self.options.batched:
            return first
        xp, parts = target_of(first).xp, []
        with exactly(first):
            for out in arrays:
                axes = leading_axes(out.ndim, self._output_axis, self.options.batched)
                out = xp.moveaxis(out, axes, self._front)
                parts.append(xp.reshape(out, (*self.x.shape[:2], -1)))
            return xp.concat(parts, axis=-1) if len(parts) > 1 else parts[0]


@contextlib.contextmanager
def _nested(contexts: tuple[AbstractContextManager[Any], ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
