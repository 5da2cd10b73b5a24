"""The model under test, as a repeatable function from host tokens to (batch, time, features)."""

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from attnmask._arrays import Array, entered, target_of, to_host
from attnmask._check.calling import keywords
from attnmask._check.compare import copied, exactly, nearby, widened
from attnmask._check.contents import Contents
from attnmask._check.options import Options
from attnmask._check.outputs import Path, companions, leading_axes, leaves, per_token
from attnmask._check.state import State, cupy_generator
from attnmask._check.values import Values


class Subject:
    """Every `run` starts from the same `state`, and restoring that ends a check."""

    def __init__(self, model: Callable[..., Any], x: Array, options: Options) -> None:
        self.model, self.like, self.options = model, x, options
        self.target = target_of(x)
        axes = leading_axes(x.ndim, options.time_axis, options.batched)
        self._axes = axes, tuple(range(len(axes)))
        host = np.moveaxis(to_host(widened(x)), *self._axes)
        self._sizes = host.shape[: len(axes)]
        self.x: Values = np.array(host if options.batched else host[None], order="C")
        self.input_name, self.kwargs = keywords(model, x, options)
        contents = Contents(model, *options.args, *options.kwargs.values())
        self.modules, self.state = contents.torch_roots, State(contents)
        self.uses_torch = bool(self.modules) or self.target.library == "torch"
        self.stateful = False  # restoring the model after each pass is paid for only if needed
        self.watched: list[Path] = []  # the arrays of the result that are compared
        self.unwatched: list[Path] = []  # others that may have an entry per token
        self.passes = 0
        self.responded = np.zeros(self.x.shape[:2], bool)  # whose output has ever moved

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
            found = dict(leaves(result))
            arrays = {path: nearby(found[path]) for path in paths}
            if keep or restores:
                arrays = {path: copied(array) for path, array in arrays.items()}
            if not self.watched:
                self._choose(arrays)
            return self._joined([arrays[path] for path in self.watched])
        finally:
            if restores:
                self.stateful |= self.state.restore()
            else:
                self.state.rewind()
                if within:  # an instrument, or a cache made under it, must not stay behind
                    self.state.rebind()

    @property
    def _output_axis(self) -> int:
        given = self.options.output_time_axis
        return self.options.time_axis if given is None else given

    def _call(self, values: Values, *within: AbstractContextManager[Any], dtype: Any = None) -> Any:
        self.passes += 1
        options = self.options
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))  # large values are meant to overflow
            if self.uses_torch:
                stack.enter_context(sys.modules["torch"].no_grad())
            if self.target.library == "cupy":
                stack.enter_context(entered(self.target))
                stack.enter_context(cupy_generator(sys.modules["cupy"]))
            for context in within:
                stack.enter_context(context)
            x = self._as_input(values, dtype)
            if self.input_name is None:
                result = self.model(x, *options.args, **self.kwargs)
            else:
                result = self.model(*options.args, **self.kwargs, **{self.input_name: x})
        return result if options.output is None else options.select(result)

    def _as_input(self, values: Values, dtype: Any) -> Array:
        """A new array each time, because a model may write into its input or keep it."""
        host = values if self.options.batched else values[0]
        if self._axes[0] != self._axes[1]:
            host = np.moveaxis(host, *self._axes[::-1])
        dtype = self.like.dtype if dtype is None else dtype
        _, xp, device = self.target
        return xp.asarray(host.copy(), dtype=dtype, device=device)

    def _choose(self, arrays: dict[Path, Array]) -> None:
        def shorter() -> Any:
            self.stateful |= self.state.restore()
            return self._call(self.x[:, :-1])

        self.watched = companions(arrays, self._output_axis, shorter)
        self.unwatched = [path for path in arrays if path not in self.watched]

    def _joined(self, arrays: list[Array]) -> Array:
        """The arrays side by side, as (batch, time, features)."""
        xp, parts = target_of(arrays[0]).xp, []
        with exactly(arrays[0]):
            for out in arrays:
                axes = leading_axes(out.ndim, self._output_axis, self.options.batched)
                if axes != self._axes[1]:
                    out = xp.moveaxis(out, axes, self._axes[1])
                if out.ndim != 3 or not self.options.batched:
                    out = xp.reshape(out, (*self.x.shape[:2], -1))
                parts.append(out)
            return xp.concat(parts, axis=-1) if len(parts) > 1 else parts[0]
