"""The picture of a mask."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from attnmask._masks.mask import Mask, home_of, place
from attnmask._masks.notebook import COLOURS
from attnmask._masks.overview import overview
from attnmask.plot._canvas import colours, index_within, legend, paint, panels
from attnmask.plot._labels import axis_labels

_BATCH_ROWS = 8
_ENTRIES, _ENTRIES_IN_A_BATCH = 256, 128  # fewer than a panel's pixels, so that no line drops out


def mask(
    mask: Mask,
    q_len: int,
    kv_len: int | None = None,
    *,
    tokens: Any = None,
    q_tokens: Any = None,
    row: int | None = None,
    figure: Any = None,
) -> Figure:
    """Draw a mask. A long one is summarised by tiles, so that a million tokens take megabytes.

    >>> figure = am.plot.mask(am.prefix_lm(2), 4, tokens=["Say", "hi", ":", "hello"])
    >>> figure.get_suptitle()
    'prefix_lm(2)'

    Args:
        tokens: a label for each key, or a list of them for each batch row. They are printed as
            plain text, and serve the queries too if there are as many.
        q_tokens: the same for the queries.
        row: the batch row to draw. By default the first 8 are drawn.
        figure: a matplotlib Figure or SubFigure to draw in, instead of a new one.
    """
    grid = place(mask, q_len, kv_len)
    shape, batch = (grid.q_len, grid.kv_len), 1 if grid.batch is None else grid.batch
    rows = range(min(batch, _BATCH_ROWS)) if row is None else [index_within("row", row, batch)]
    labels = [axis_labels(tokens, q_tokens, shape, row) for row in rows]
    view = overview(grid, home_of(grid), rows, _ENTRIES if len(rows) == 1 else _ENTRIES_IN_A_BATCH)
    labelled = tokens is not None or q_tokens is not None
    result, axes = panels(figure, len(rows), shape, labelled, [repr(mask)])
    for panel, row, states, names in zip(axes, rows, view.states, labels, strict=True):
        paint(panel, colours(COLOURS, states), view.steps, shape, names)
        if grid.batch is not None:
            panel.set_title(f"batch row {row} of {batch}", fontsize=9)
        if labelled:  # each batch row may have its own
            panel.tick_params(labelleft=True, labelbottom=True)
    legend(result, [(COLOURS[s], view.names[s]) for s in np.unique(view.states)[::-1]], view.steps)
    return result
