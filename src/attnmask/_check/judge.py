"""Decides whether an output that moved shows a leak, rounding, or noise.

Most causal models repeat their outputs bit for bit. Mixtures of experts and FFT convolutions do
not, and they move by as much as a weak leak, so no tolerance tells the two apart. Precision does:
in float64 rounding shrinks a billion times and a leak stays.
"""

import contextlib
from dataclasses import replace

import numpy as np

from attnmask._check.compare import epsilon
from attnmask._check.meter import Meter
from attnmask._check.signatures import Faint, classify, is_confined, is_steady
from attnmask._check.subject import Subject
from attnmask._check.trial import Inconclusive, Trial
from attnmask._check.values import Source, Style

FLOAT64_NOISE = 1e-12
FLOAT32_NOISE = 2.0**-17
FLOAT32_STEP = 2.0**-23
SHRINKAGE = 1e-7  # rounding shrinks by more than this in float64


class Judge:
    """Owns the meter of the sweep, and exchanges or loosens it when a model proves noisy."""

    def __init__(self, subject: Subject, source: Source) -> None:
        self.subject, self.source = subject, source
        self.meter = self.native = Meter(subject)
        self.wide = Meter(subject, "float64", FLOAT64_NOISE)
        # Outside torch, only a float64 input widens the arithmetic.
        self.can_widen = subject.uses_torch or not source.are_ids
        self.warmed_up = False
        self.unsteady: Style | None = None  # the values that last gave an unsteady change
        self.doubt: str | None = None

    def convicts(self, trial: Trial) -> Meter | None:
        """The meter that shows the trial's leak. With None, the probe must be made again."""
        size, growth = self.native.change(trial.base, trial.other, trial.watched)
        peak = float(np.nan_to_num(size).max())
        spacing = epsilon(self.native.output(trial.base))
        noise = max(FLOAT32_NOISE, 4 * spacing)
        # Inside a torch model there may be half precision or dropout that its output hides.
        is_clear = peak > 16 * noise * growth and not self.subject.uses_torch
        if (self.meter is self.wide or not is_clear) and self._widens(trial, spacing):
            return self._by_precision(trial, peak, growth)
        if not peak or not self._repeats(trial, self.native, times=2):
            return None
        if 0 < spacing < FLOAT64_NOISE and peak <= FLOAT64_NOISE * growth:
            self._tolerate(trial, self.native, FLOAT64_NOISE)
            return None
        if not self._survives(trial, self.native):
            return None
        if spacing and peak <= noise * growth:
            return self._by_direction(trial, noise)
        # Rounding that comes along with a leak must not be listed as more of it.
        return replace(self.native, tolerance=min(FLOAT32_NOISE, peak / growth / 100))

    def insist(self, trial: Trial, meter: Meter) -> None:
        """Repeat a trial until a coin that the model tosses would have shown."""
        self.warmed_up = True
        self._repeats(trial, meter, times=0)

    def _widens(self, trial: Trial, spacing: float) -> bool:
        """Whether the trial runs in float64, and that is wider than what it ran in."""
        if self.can_widen and (self.subject.uses_torch or not 0 < spacing < FLOAT64_NOISE):
            with contextlib.suppress(Exception):  # any kernel may lack float64
                if epsilon(self.wide.output(trial.base)) < FLOAT64_NOISE:
                    self.wide.output(trial.other)
                    return True
        self.can_widen, self.meter = False, self.native
        return False

    def _by_precision(self, trial: Trial, native_peak: float, growth: float) -> Meter | None:
        peak = float(trial.size(self.wide).max())
        if peak > SHRINKAGE * native_peak and not self._is_filter_rounding(trial, peak / growth):
            holds = self._repeats(trial, self.wide, times=1) and self._survives(trial, self.wide)
            return self.wide if holds else None
        if self.meter is self.wide:
            self._tolerate(trial, self.wide, 4 * peak)
        elif self._needs_native_path(trial):
            return self.native if self._repeats(trial, self.native, times=2) else None
        self.meter = self.wide
        return None

    def _is_filter_rounding(self, trial: Trial, strength: float) -> bool:
        """An FFT filter whose spectrum is float32 reaches every query faintly, in float64 too."""
        if strength > 2 * FLOAT32_STEP:
            return False
        moved = trial.size(replace(self.wide, tolerance=FLOAT64_NOISE)) > 0
        if (trial.watched & ~moved)[moved.any(1)].any():
            return False
        # Torch shows its operations. Elsewhere, the sign is rounding that grows with the values.
        if not self.subject.uses_torch and not self.wide.saw_fft:
            style = self.source.style(large=True)
            bold = Trial.drawn(self.source, trial.base, trial.changed, trial.watched, style)
            with contextlib.suppress(Exception):  # the model may reject these values
                native, wide = bold.size(self.native), bold.size(replace(self.wide, tolerance=0.0))
                self.wide.saw_fft = abs(native - wide).max() > max(FLOAT32_NOISE, wide.max() / 50)
        return self.wide.saw_fft

    def _needs_native_path(self, trial: Trial) -> bool:
        """Whether a change that float64 removed is a leak all the same."""
        size = trial.size(self.native)
        if size.max() <= FLOAT32_NOISE:
            return False
        if self.subject.uses_torch and not trial.size(Meter(self.subject, "control")).any():
            return True  # it lives in a fused path, which any instrument turns off
        return not self.wide.skipped_dropout and is_confined(trial, self.native, self.source)

    def _by_direction(self, trial: Trial, noise: float) -> Meter | None:
        kind = classify(trial, self.native, self.source)
        if kind is Faint.LEAK:
            return self.native
        # In half precision, rounding is as large as a leak that matters.
        if kind is Faint.UNCLEAR or noise > FLOAT32_NOISE:
            self.doubt = (
                f"outputs moved by less than {noise:.1g} of their size, too little to tell a leak "
                "from rounding (an FFT does this). Check the model in float64."
            )
        else:
            noise = min(noise, 16 * float(trial.size(self.native).max()))
        self._tolerate(trial, self.native, noise)
        return None

    def _repeats(self, trial: Trial, meter: Meter, times: int) -> bool:
        """Whether both inputs give their outputs again. One failure may be a model warming up."""
        for sample in (trial.base, trial.other) * (8 if self.warmed_up else times):
            if not meter.change(sample, sample, trial.watched, fresh=True).size.any():
                continue
            if self.warmed_up:
                raise Inconclusive(
                    "the same input gave different outputs although the global random state was "
                    "the same. Seed the model's own generator inside each call, and clear any "
                    "state that it keeps between calls."
                )
            self.warmed_up = self.subject.stateful = True
            self.subject.state.restore()
            trial.base.outputs.clear()
            return False
        return True

    def _survives(self, trial: Trial, meter: Meter) -> bool:
        """False if large values may merely have drowned the arithmetic.

        They are retired the second time, since a leak that only just beats a weak fill is as
        unsteady as rounding.
        """
        if trial.style.gain == 1 or is_steady(trial, meter, self.source):
            return True
        if self.unsteady is trial.style:
            self.source.retire(trial.style)
        self.unsteady = trial.style
        return False

    def _tolerate(self, trial: Trial, meter: Meter, level: float) -> None:
        """Keep this rounding from coming up again: by a tolerance, or else by smaller values."""
        if trial.style.gain > 1 and meter.tolerance:
            self.source.retire(trial.style)
        else:
            meter.tolerance = max(level, 2 * meter.tolerance)
