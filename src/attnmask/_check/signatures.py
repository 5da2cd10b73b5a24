"""Experiments that tell a leak from rounding where running in float64 does not settle it."""

import enum
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from attnmask._check.compare import direction
from attnmask._check.meter import Meter, Sample
from attnmask._check.trial import Trial
from attnmask._check.values import Source

CONTEXTS = 16
SIGNIFICANT = 5  # standard deviations
NUDGES = 3
DRAWS = 12


class Faint(enum.Enum):
    LEAK = enum.auto()
    ROUNDING = enum.auto()
    UNCLEAR = enum.auto()


def is_steady(trial: Trial, meter: Meter, source: Source) -> bool:
    """Whether a change under large values stays about the same when they are nudged.

    Products of large values can drown the rest even in float64, and such rounding comes out anew.
    """
    exact = replace(meter, tolerance=0.0)
    back = replace(trial, base=trial.other, other=trial.base)  # so that both share one scale
    nudged = (Sample(source.nudge(trial.other.values, trial.changed)) for _ in range(NUDGES))
    limit = back.size(exact).max() / 4
    return any(replace(back, other=sample).size(exact).max() < limit for sample in nudged)


def is_confined(trial: Trial, meter: Meter, source: Source) -> bool:
    """Whether a few queries keep taking new values while the others stay as they are.

    That is a leak even if float64 removes it: positions compared in half precision collide.
    Rounding moves most queries, or flips a few between two or three values.
    """
    suspects = trial.size(meter) > 0
    seen, novelties = [trial.base, trial.other], np.zeros(suspects.shape, int)
    for count in range(DRAWS):
        style = source.style(large=count % 3 < 2)
        new = Trial.drawn(source, trial.base, trial.changed, trial.watched, style)
        moved = np.array([replace(new, base=earlier).size(meter) > 0 for earlier in seen])
        novelties += moved.all(0) & suspects
        if moved.any(0).sum() > trial.watched.sum() / 4 or novelties.max() < (count + 1) // 6:
            return False
        if novelties.max() == DRAWS // 3:
            return True
        seen.append(new.other)
    return False


def classify(trial: Trial, meter: Meter, source: Source) -> Faint:
    """Make the same change to one token among other neighbours.

    A faint leak pushes the output the same way each time. Rounding has little direction, and that
    of a mixture of experts comes and goes.
    """
    single = trial.narrowed(meter)
    exact, changed = Meter(meter.subject), single.changed
    row = int(single.size(exact).max(1).argmax())
    watched = trial.watched[row]
    directions = []
    for _ in range(CONTEXTS):
        scene = source.scene()
        base, other = Sample(scene), Sample(scene.copy())
        base.values[changed] = single.base.values[changed]
        other.values[changed] = single.other.values[changed]
        directions.append(direction(exact.output(base), exact.output(other), row)[watched])
        if len(directions) == CONTEXTS // 4 and not np.any(directions):
            return Faint.ROUNDING
    signs = np.array(directions)  # (contexts, queries, features)
    significance, share = _agreement(signs.reshape(CONTEXTS, -1))
    moved = signs.any(2)
    # Rounding that moved one query every time would move many others as well.
    is_pinned = moved.all(0).any() and moved.mean(1).max() < 0.25
    if is_pinned or (significance > SIGNIFICANT and share > 0.6):
        return Faint.LEAK
    # An FFT spreads its rounding evenly; experts spare the tokens with few before them.
    is_even = moved.mean(0).min() > 0.7
    return Faint.UNCLEAR if is_even or significance > SIGNIFICANT else Faint.ROUNDING


def _agreement(signs: NDArray[np.int8]) -> tuple[float, float]:
    """How far the rows point the same way: against chance, and as a share of the most possible."""
    rows = signs[:, signs.any(0)].astype(np.float32)
    pairs, most = (np.triu(cells @ cells.T, 1) for cells in (rows, abs(rows)))
    total = float(pairs.sum())
    return total / max(float(np.linalg.norm(pairs)), 1), total / max(float(most.sum()), 1)
