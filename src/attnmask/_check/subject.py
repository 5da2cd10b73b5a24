"""The model under test, as a repeatable function from host tokens to (batch, time, features)."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from attnmask._arrays import Array, entered, library_of, target_of, to_host
from attnmask._check import state
from attnmask._check.calling import keywords
from attnmask._check.compare import exactly, widened
from attnmask._check.options import Options
from attnmask._check.outputs import leading_axes, leaves, per_token
from attnmask._check.values import Values


class Subject:
    """Every `run` starts from the same model state and random state; `restore` ends a check."""

    def __init__(self, model: Callable[..., Any], x: Array, options: Options) -> None:
        self.model, self.like, self.options = model, x, options
        self.target = target_of(x)
        axes = leading_axes(x.ndim, options.time_axis, options.batched)
        self._axes = axes, tuple(range(len(axes)))
        host = np.moveaxis(to_host(widened(x)), *self._axes)
        self._sizes = host.shape[: len(axes)]
        self.x: Values = np.array(host if options.batched else host[None], order="C")
        self.modules, nnx_modules = state.find_modules(model, options.args, options.kwargs)
        self.input_name, self.kwargs = keywords(model, x, options)
        self.uses_torch = bool(self.modules) or self.target.library == "torch"
        self._rewind = state.random_state()
        self._rebind, self._refill = state.model_state(self.modules, nnx_modules)
        self.stateful = False  # restoring the model after each pass is paid for only if needed
        self.paths: list[tuple[Any, ...]] = []
        self.passes = 0
        self.responded = np.zeros(self.x.shape[:2], bool)  # whose output has ever moved

    def restore(self) -> bool:
        """Whether the model had changed."""
        self._rewind()
        return self._rebind() | self._refill()

    def run(self, values: Values, *within: AbstractContextManager[Any], dtype: Any = None) -> Array:
        """One forward pass inside the contexts `within`, with the input as `dtype` if given."""
        self.passes += 1
        try:
            with contextlib.ExitStack() as stack:
                for context in (self._quiet(), *within):
                    stack.enter_context(context)
                result = self._call(self._as_input(values, dtype))
            return self._as_output(result)
        finally:
            if self.stateful or self.passes == 1:
                self.stateful |= self.restore()
            else:
                self._rewind()
                if within:  # an instrument, or a cache made under it, must not stay behind
                    self._rebind()

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))  # large values are meant to overflow
            if self.uses_torch:
                stack.enter_context(sys.modules["torch"].no_grad())
            if self.target.library == "cupy":
                stack.enter_context(entered(self.target))
                stack.enter_context(state.cupy_generator(sys.modules["cupy"]))
            yield

    def _call(self, x: Array) -> Any:
        if self.input_name is None:
            return self.model(x, *self.options.args, **self.kwargs)
        return self.model(*self.options.args, **self.kwargs, **{self.input_name: x})

    def _as_input(self, values: Values, dtype: Any) -> Array:
        """A new array each time, because a model may write into its input or keep it."""
        host = np.moveaxis(values if self.options.batched else values[0], *self._axes[::-1])
        dtype = self.like.dtype if dtype is None else dtype
        _, xp, device = self.target
        return xp.asarray(np.array(host, order="C"), dtype=dtype, device=device)

    def _as_output(self, result: Any) -> Array:
        options = self.options
        time_axis = options.time_axis_of_output
        if options.output is not None:
            result = options.select(result)
        self.paths = self.paths or per_token(result, self._sizes, time_axis)
        out = next(array for path, array in leaves(result) if path == self.paths[0])
        if library_of(out) == "torch":
            out = out.detach()
        xp = target_of(out).xp
        axes = leading_axes(out.ndim, time_axis, options.batched)
        with exactly(out):
            if axes != self._axes[1]:
                out = xp.moveaxis(out, axes, self._axes[1])
            return xp.reshape(out, (*self.x.shape[:2], -1))
