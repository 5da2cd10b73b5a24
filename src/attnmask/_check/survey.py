"""Measures a confirmed leak: one key at a time, on every query."""

from dataclasses import dataclass, replace

import numpy as np

from attnmask._check.compare import Floats
from attnmask._check.meter import Meter
from attnmask._check.plan import token
from attnmask._check.progress import tracked
from attnmask._check.reach import Flags, Reach
from attnmask._check.trial import Inconclusive, Trial
from attnmask._check.values import Source


@dataclass(frozen=True)
class Column:
    """What changing one key did to each query, and which queries may not depend on it."""

    row: int
    key: int
    size: Floats  # (batch, time)
    forbidden: Flags

    @classmethod
    def of(cls, trial: Trial, meter: Meter, reach: Reach) -> "Column":
        changed = trial.changed
        row, key = map(int, np.argwhere(changed)[0])
        size = meter.change(trial.base, trial.other, np.ones_like(changed)).size
        return cls(row, key, size, reach.blind_to(changed))

    @property
    def leaked(self) -> Flags:
        return self.forbidden & (self.size > 0)


def could_be_chance(columns: list[Column]) -> bool:
    """Whether other keys did nothing, or the very same, to the queries that the first one moved.

    Noise with few outcomes, such as a layer that is dropped at random, looks like that.
    """
    first = columns[0]
    if not (first.leaked.sum(1) > first.forbidden.sum(1) / 2).any():
        return False  # such noise moves whole rows
    for column in columns[1:]:
        common = first.leaked & column.forbidden
        sizes = column.size[common]
        if common.any() and (not sizes.any() or (sizes == first.size[common]).all()):
            return True
    return len(columns) == 1


def pinned(trial: Trial, meter: Meter, source: Source) -> tuple[Trial, Meter]:
    """The leak of `trial` for a single key, with ordinary values if those show it."""
    if trial.style.gain > 1:
        mild = Trial.drawn(source, trial.base, trial.changed, trial.watched, source.style(False))
        if mild.size(meter).any():
            trial = mild
    trial = trial.narrowed(meter)
    for candidate in (meter, replace(meter, tolerance=0.0)):
        if trial.size(candidate).any():
            return trial, candidate
    raise Inconclusive("hidden tokens moved an output, but overflows hid which token did it.")


def survey(
    trial: Trial, meter: Meter, source: Source, reach: Reach, exhaustive: bool
) -> list[Column]:
    """The column of a pinned trial first, then those of a few other keys, or of all."""
    first = Column.of(trial, meter, reach)
    length = reach.judged.shape[1]
    # The neighbour tells a band from a chunk, and the middle a missing mask from an inverted one.
    keys = range(length) if exhaustive else (abs(first.key - 1), min(length // 2 + 1, length - 2))
    columns = [first]
    for key in tracked(sorted({*keys} & {*range(length)} - {first.key}), "Mapping"):
        changed = token(reach, first.row, key)
        other = Trial.drawn(source, trial.base, changed, trial.watched, trial.style)
        if other.changed.any():
            columns.append(Column.of(other, meter, reach))
    return columns
