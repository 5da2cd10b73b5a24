"""Tells a faint leak from rounding where the model cannot run in float64.

The same change to one token is made among other neighbours. A leak pushes the output the same way
each time. Rounding has no direction, and that of a mixture of experts comes and goes.
"""

import enum

import numpy as np

from attnmask._check.compare import direction
from attnmask._check.meter import Meter, Sample
from attnmask._check.trial import Trial
from attnmask._check.values import Source

CONTEXTS = 16


class Faint(enum.Enum):
    LEAK = enum.auto()
    ROUNDING = enum.auto()
    UNCLEAR = enum.auto()


def classify(trial: Trial, meter: Meter, source: Source) -> Faint:
    single = trial.narrowed(meter)
    exact, changed = Meter(meter.subject), single.changed
    row, query = map(int, np.unravel_index(single.size(exact).argmax(), changed.shape))
    directions, spreads = [], []
    for _ in range(CONTEXTS):
        scene = source.scene()
        base, other = Sample(scene), Sample(scene.copy())
        base.values[changed] = single.base.values[changed]
        other.values[changed] = single.other.values[changed]
        moved = exact.change(base, other, trial.watched).size[row] != 0
        spreads.append(moved.sum() / trial.watched[row].sum())
        directions.append(direction(exact.output(base), exact.output(other), row, query))
        if len(spreads) == CONTEXTS // 4 and not any(spreads):
            return Faint.ROUNDING
    signs = np.array(directions)
    agreement = (signs.sum(0) ** 2).sum() / max((signs**2).sum(), 1)  # about 1 by chance
    if agreement > 3 + 8 / max(np.count_nonzero(signs.any(0)), 1):
        return Faint.LEAK
    if not signs.any(1).all():
        return Faint.ROUNDING
    # It moves every time. An FFT's rounding would then move most other tokens as well.
    return Faint.LEAK if max(spreads) < 0.5 else Faint.UNCLEAR
