"""A pair of inputs that differ in hidden tokens, and how to narrow it down to one token."""

from dataclasses import dataclass, replace

import numpy as np

from attnmask._check.compare import Floats
from attnmask._check.meter import Meter, Sample
from attnmask._check.reach import Flags
from attnmask._check.values import Source, Style


class Inconclusive(Exception):
    """The probes cannot show anything about this model; the message says why."""


@dataclass(frozen=True)
class Trial:
    base: Sample
    other: Sample
    watched: Flags
    style: Style

    @classmethod
    def drawn(
        cls, source: Source, base: Sample, changed: Flags, watched: Flags, style: Style
    ) -> "Trial":
        other = Sample(source.redraw(base.values, changed, style), style.gain)
        return cls(base, other, watched, style)

    def size(self, meter: Meter) -> Floats:
        """How far each watched output moved; an overflow counts for nothing."""
        return np.nan_to_num(meter.change(self.base, self.other, self.watched).size)

    @property
    def changed(self) -> Flags:
        a, b = self.base.values, self.other.values
        cells = (a != b) & ~(np.isnan(a) & np.isnan(b))
        return np.asarray(cells.reshape(*cells.shape[:2], -1).any(-1))

    def narrowed(self, meter: Meter) -> "Trial":
        """A trial whose inputs differ in one token, found by halving.

        The inputs in between take over the new tokens one by one. The output moves somewhere on
        that way even if no token moves it alone, which is how routing leaks behave.
        """
        trial, exact = self, replace(meter, tolerance=0.0)
        while len(tokens := np.argwhere(trial.changed)) > 1:
            half = tuple(tokens[: len(tokens) // 2].T)
            middle = Sample(trial.base.values.copy(), trial.other.gain)
            middle.values[half] = trial.other.values[half]
            halves = replace(trial, other=middle), replace(trial, base=middle)
            trial = max(halves, key=lambda half: float(half.size(exact).max()))
        return trial
