"""What the pictures share: a figure of panels, each a grid with queries down and keys across."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from attnmask._formula.leaves import whole_number
from attnmask._masks.overview import Steps
from attnmask.plot._labels import LITERAL, plain

LEAK = "#e66100"  # orange on blue and grey stays distinct in every kind of colour blindness
_MOST_LABELS, _MOST_LINES, _MOST_MARKS = 40, 40, 64


class Picture(Figure):
    """A figure that a notebook displays although pyplot has not set that up."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def index_within(name: str, index: Any, count: int) -> int:
    """Check the index of a batch row or a head."""
    if whole_number(name, index, 0) >= count:
        raise ValueError(f"{name} must be below {count}, got {index}")
    return int(index)


def panels(
    figure: Any,
    count: int,
    shape: tuple[int, int],
    labelled: bool,
    title: Sequence[str],
    aside: float = 0,
) -> tuple[Figure, list[Axes]]:
    """`count` panels of `shape` cells below the lines of `title`, in `figure` or in a new one.

    A new one has `aside` more inches of width.
    """
    if 0 in (count, *shape):
        raise ValueError(f"there is nothing to draw in {count} grids of {shape[0]} x {shape[1]}")
    columns = count if count <= 4 else math.ceil(math.sqrt(count * 4 / 3))
    rows = -(-count // columns)
    side = 4.4 if count == 1 else 2.6
    side = max(side, 0.13 * min(max(shape), _MOST_LABELS) * labelled)
    ratio = min(max(shape[0] / shape[1], 1 / 5), 5)
    margin = 1.2 + 0.6 * labelled
    width = max(5.6, columns * side / max(ratio, 1) + margin + aside)
    lines = [part for line in plain(title, 300) for part in textwrap.wrap(line, int(width * 11))]
    if figure is None:
        height = rows * (side * min(ratio, 1) + 0.25) + margin + 0.18 * len(lines)
        figure = Picture(figsize=(width, height), layout="constrained")
        FigureCanvasAgg(figure)
    elif not isinstance(figure, FigureBase):
        raise TypeError(f"figure must be a Figure or SubFigure, got {type(figure).__name__}")
    figure.suptitle("\n".join(lines), fontsize=10, **LITERAL)
    axes = [figure.add_subplot(rows, columns, n + 1, box_aspect=ratio) for n in range(count)]
    for n, panel in enumerate(axes):
        left, bottom = n % columns == 0, n + columns >= count
        panel.set(ylabel="query" * left, xlabel="key" * bottom)
        panel.tick_params(labelleft=left, labelbottom=bottom, labelsize=8, length=2)
    return figure, axes


def colours(palette: Sequence[str], classes: np.ndarray) -> np.ndarray:
    """The RGB of each entry of `classes`, which index `palette`."""
    return np.asarray(np.array([to_rgb(colour) for colour in palette])[classes])


def paint(panel: Axes, rgb: np.ndarray, steps: Steps, shape: tuple[int, int], labels: Any) -> None:
    """Draw blocks of `steps` tokens, on axes that count tokens."""
    right, bottom = rgb.shape[1] * steps[1] - 0.5, rgb.shape[0] * steps[0] - 0.5
    extent = (-0.5, right, bottom, -0.5)
    panel.imshow(rgb, extent=extent, origin="upper", aspect="auto", interpolation="nearest")
    panel.grid(False)
    panel.spines[:].set(color="#999999", linewidth=0.5, zorder=-1)  # or it would cover the sinks
    for axis, length, names in zip((panel.yaxis, panel.xaxis), shape, labels, strict=True):
        if names is None:
            # Ticks take most of the time of a picture.
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 4, 5], integer=True, min_n_ticks=1))
        else:
            step, turn = -(-length // _MOST_LABELS), 90 * (axis is panel.xaxis)
            axis.set_ticks(range(0, length, step), plain(names[::step]), rotation=turn, **LITERAL)
    if max(shape) <= _MOST_LINES:
        panel.hlines(np.arange(1, shape[0]) - 0.5, -0.5, right, "white", linewidth=0.5)
        panel.vlines(np.arange(1, shape[1]) - 0.5, -0.5, bottom, "white", linewidth=0.5)
    panel.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5))


def mark(panel: Axes, leaks: np.ndarray, steps: Steps) -> None:
    """Put a cross on each leaking block, where they are so few that the eye could miss them."""
    if 0 < np.count_nonzero(leaks) <= _MOST_MARKS:
        y, x = ((i + 0.5) * step - 0.5 for i, step in zip(np.nonzero(leaks), steps, strict=True))
        style: dict[str, Any] = {"edgecolors": "black", "linewidths": 0.6, "clip_on": False}
        panel.scatter(x, y, 36, LEAK, marker="X", zorder=3, **style)


def legend(figure: Any, entries: Sequence[tuple[str, str]], steps: Steps) -> None:
    """Name the (colour, meaning) `entries` below the panels."""
    handles = [Patch(facecolor=c, edgecolor="#555555", linewidth=0.5, label=x) for c, x in entries]
    figure.legend(
        handles=handles,
        loc="outside lower center" if figure.figure.get_constrained_layout() else "lower center",
        ncols=3,
        fontsize=8,
        frameon=False,
        title=None if steps == (1, 1) else f"in blocks of {steps[0]} x {steps[1]} cells",
        title_fontsize=8,
    )
