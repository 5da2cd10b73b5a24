"""The picture of a checker's report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from attnmask._masks.notebook import COLOURS
from attnmask._masks.overview import pool, steps_for
from attnmask.plot._canvas import LEAK, colours, legend, mark, paint, panels
from attnmask.plot._labels import axis_labels

_ENTRIES = 256
# A block takes the last of these that any of its cells has.
_CLASSES = (
    (COLOURS[0], "hidden, no effect"),
    ("#ffffff", "hidden, not probed"),
    (COLOURS[1], "allowed"),
    (COLOURS[2], "allowed, has an effect"),
    ("#40004b", "leak from another row"),
    (LEAK, "leak"),
)
_UNPROBED, _ALLOWED, _USED, _ACROSS, _LEAK = range(1, 6)


def report(report: Any, *, tokens: Any = None, figure: Any = None) -> Figure:
    """Draw the dependencies that a check measured over the mask that it expected.

    >>> x = np.random.default_rng(0).normal(size=(1, 8, 4))
    >>> found = am.check_causal(lambda x: x + np.roll(x, -1, 1), x, exhaustive=True)
    >>> am.plot.report(found).get_suptitle()[:4]
    'LEAK'

    A check stops at the first leaks that it finds; `exhaustive=True` fills the picture. It shows
    the batch row that leaked, or row 0. `tokens` and `figure` are as for `plot.mask`.
    """
    if not hasattr(type(report), "influence"):
        raise TypeError(
            f"report must come from check_causal or check_mask, got {type(report).__name__}"
        )
    classes = _classes(report)
    shape, steps = (len(classes), len(classes)), steps_for(classes.shape, _ENTRIES)
    classes = pool(np.maximum, classes, steps)
    labels = axis_labels(tokens, None, shape, report.rows[0][0] if report.rows else 0)
    result, (panel,) = panels(figure, 1, shape, tokens is not None, _title(report))
    paint(panel, colours([colour for colour, _ in _CLASSES], classes), steps, shape, labels)
    mark(panel, classes == _LEAK, steps)
    legend(result, [_CLASSES[n] for n in np.unique(classes)[::-1]], steps)
    return result


def _classes(report: Any) -> np.ndarray:
    expected, influence = report.expected, report.influence
    classes = np.zeros(expected.shape, np.int8)
    classes[np.isnan(influence)] = _UNPROBED
    classes[expected] = _ALLOWED
    classes[expected & (influence > 0)] = _USED
    # The report's pairs decide what leaked: a measured change may be mere rounding.
    for pair, (query_row, key_row) in zip(report.leaks, report.rows, strict=True):
        classes[pair] = _LEAK if key_row == query_row else _ACROSS
    return classes


def _title(report: Any) -> list[str]:
    lines = [str(report).splitlines()[0].partition(" (")[0]]  # the verdict, without its cost
    if report.module is not None:
        lines.append(f"First leaking module: {report.module or 'the top-level forward'}")
    return lines
