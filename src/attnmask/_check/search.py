"""Makes the planned probes until one shows a leak."""

import contextlib
from dataclasses import replace

import numpy as np

from attnmask._check.compare import unreadable
from attnmask._check.judge import Judge
from attnmask._check.meter import Meter, Sample
from attnmask._check.plan import Probe
from attnmask._check.progress import tracked
from attnmask._check.reach import Flags, Reach
from attnmask._check.survey import Column
from attnmask._check.trial import Inconclusive, Trial

Sighting = tuple[Trial, Meter]


class Search:
    def __init__(self, judge: Judge, reach: Reach) -> None:
        self.judge, self.reach, self.source = judge, reach, judge.source
        self.given = Sample(self.source.x)
        self.clean: list[Probe] = []  # the probes that worked and showed nothing
        self.columns: list[Column] = []
        self.doubt: str | None = None
        self.responded = False  # whether any probe has moved any output

    def run(self, probes: list[Probe]) -> Sighting | None:
        """The first leak, or None for a clean model. Raises `Inconclusive` for neither."""
        blind = self._unreadable(self.given)
        if blind.any():
            row, query = np.argwhere(blind)[0]
            self.doubt = (
                f"the output is NaN or infinite at {blind.sum()} of {blind.size} positions, first "
                f"at query {query} of row {row}, so a change there cannot be seen. A query "
                "with no visible key, as under an inverted mask, does this."
            )
        if not probes or not (self.reach.judged & ~blind).any():
            raise Inconclusive(self.doubt or "the mask hides nothing from an input of this shape.")
        if sighting := self._sweep(probes):
            return sighting
        if doubt := self.doubt or self.judge.doubt or self._unresponsive():
            raise Inconclusive(doubt)
        if blind.shape[1] == 1:
            raise Inconclusive("x has a single token per row; pass a longer sequence.")
        return None

    def _sweep(self, probes: list[Probe]) -> Sighting | None:
        main = self.given
        if (main.values == main.values[:, :1]).all():  # a placeholder: zeros silence many leaks
            main = self._scene(main)
        if (kept := self.source.kept).any():
            probes = [replace(probe, changed=probe.changed & ~kept) for probe in probes]
        scene, base = 0, main
        for probe in tracked(probes, "Probing"):
            if probe.scene != scene:
                scene, base = probe.scene, self._scene(main) if probe.scene else main
            if sighting := self._probe(base, probe):
                return sighting
        return None

    def _scene(self, fallback: Sample) -> Sample:
        """A random input to start from, in the boldest style that the model can take."""
        while True:
            style, sample = self.source.style(large=False), Sample(self.source.scene())
            with contextlib.suppress(Exception):  # the model may reject these values
                if not self._unreadable(sample).any():
                    return sample
            if not self.source.retire(style):
                return fallback

    def _unreadable(self, sample: Sample) -> Flags:
        return unreadable(self.judge.meter.output(sample)) & self.reach.judged

    def _probe(self, base: Sample, probe: Probe) -> Sighting | None:
        """Make one probe, again and again while that takes safer values or another meter."""
        while True:
            style, meter = self.source.style(probe.large), self.judge.meter
            trial = Trial.drawn(self.source, base, probe.changed, probe.watched, style)
            quick = self.responded and not probe.mapped  # if only the watched outputs matter
            try:
                size = meter.change(base, trial.other, probe.watched, fresh=quick).size
            except Exception:
                if self.source.retire(style):
                    continue
                raise
            if not self.responded:
                self.responded = bool(meter.change(base, trial.other, self.reach.judged).size.any())
            if not np.count_nonzero(size):
                self.clean.append(probe)
                if probe.mapped and trial.changed.any():
                    self.columns.append(Column.of(trial, meter, self.reach))
                return None
            # An overflow spoils other tokens in causal models too (0 x inf), so it shows nothing.
            if np.isnan(size).any() and self.source.retire(style):
                continue
            if not np.nan_to_num(size).any():
                self.doubt = "changing hidden tokens made other outputs NaN or infinite."
                return None
            if witness := self.judge.convicts(trial):
                return trial, witness

    def _unresponsive(self) -> str | None:
        """A model that ignores its input passes every probe."""
        if self.responded:
            return None
        style, judged = self.source.style(large=False), self.reach.judged
        trial = Trial.drawn(self.source, self.given, np.ones_like(judged), judged, style)
        if not trial.changed.any():
            return "there was no other token to try; pass an x with varied tokens."
        if trial.size(self.judge.meter).any():
            return None
        return (
            "no output moved whichever token changed, so the model seems to ignore x. A last "
            "layer initialised to zero does this."
        )
