"""Runs inputs through the model, natively or in float64, and measures how far outputs move."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from attnmask._arrays import Array
from attnmask._check.compare import Floats, copied, differ, distance, exactly
from attnmask._check.reach import Flags
from attnmask._check.subject import Subject
from attnmask._check.values import Values

Mode = Literal["native", "float64", "control"]


@dataclass(eq=False)
class Sample:
    """An input, and its output in each mode that it has been run in."""

    values: Values
    gain: float = 1.0  # how much larger than usual some of the values are
    outputs: dict[Mode, Array] = field(default_factory=dict)
    _known: dict[Mode, tuple[Array, Array, Floats]] = field(default_factory=dict)

    def distance(self, mode: Mode, before: Array, after: Array) -> Floats:
        """From another output to this sample's. The last is kept: a leak is read many times."""
        known = self._known.get(mode)
        if not known or known[0] is not before or known[1] is not after:
            size = distance(before, after, differ(before, after))
            known = self._known[mode] = before, after, size
        return known[2]


class Change(NamedTuple):
    size: Floats  # per token, relative to the first output; NaN where an output overflowed
    growth: float  # how much larger the second input or output is, and so its rounding errors


@dataclass
class Meter:
    """Takes a change up to `tolerance` for none."""

    subject: Subject
    mode: Mode = "native"
    tolerance: float = 0.0
    skipped_dropout: bool = False
    saw_fft: bool = False

    def run(
        self, sample: Sample, *within: AbstractContextManager[Any], keep: bool = False
    ) -> Array:
        subject = self.subject
        if self.mode == "native":
            return subject.run(sample.values, *within, keep=keep)
        dtype = None if subject.uses_torch else subject.target.xp.float64
        return subject.run(sample.values, self._instrument(), *within, dtype=dtype, keep=keep)

    def output(self, sample: Sample) -> Array:
        if self.mode not in sample.outputs:
            sample.outputs[self.mode] = self.run(sample, keep=True)
        return sample.outputs[self.mode]

    def change(self, base: Sample, other: Sample, watched: Flags, *, fresh: bool = False) -> Change:
        """The change at the `watched` tokens. With `fresh`, `other` gets a new pass."""
        before = self.output(base)
        after = self.run(other) if fresh else self.output(other)
        if fresh:
            if _is_still(before, after, watched, self.floor(other)):
                return Change(np.zeros(watched.shape), 1.0)
            if other is not base:
                after = other.outputs[self.mode] = copied(after)
        size = other.distance(self.mode, before, after)
        quiet = ~watched | (size <= self.floor(other))
        return Change(np.where(quiet, 0, size), max(np.nan_to_num(size).max(), other.gain))

    def floor(self, sample: Sample) -> float:
        """Large values raise rounding errors, but a tolerance leaves room for the first 100x."""
        return self.tolerance * max(1, sample.gain / 100)

    @contextlib.contextmanager
    def _instrument(self) -> Iterator[None]:
        with uncompiled():
            if self.subject.uses_torch:
                from attnmask._check.float64 import Float64

                with Float64(active=self.mode == "float64") as mode:
                    yield
                self.skipped_dropout |= mode.skipped_dropout
                self.saw_fft |= mode.saw_fft
            elif "jax" in sys.modules:  # JAX models take NumPy inputs too
                with sys.modules["jax"].enable_x64(True):
                    yield
            else:
                yield


def _is_still(before: Array, after: Array, watched: Flags, floor: float) -> bool:
    """The quick answer for a clean probe, which reads little but the `watched` tokens."""
    (times,) = np.logical_or.reduce(watched).nonzero()
    span = slice(int(times[0]), int(times[-1]) + 1)
    with exactly(before):
        before, after = before[:, span, :], after[:, span, :]
    moved = differ(before, after) & watched[:, span]
    if not np.count_nonzero(moved):
        return True
    # Fewer tokens give a smaller scale, so this errs towards a closer look.
    return bool(floor and (distance(before, after, moved) <= floor).all())


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """For an instrumented pass: torch must not compile it, and its warnings are not the user's."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))
        yield
