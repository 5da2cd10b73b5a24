"""A causal mask or window as a few strided rectangles, for masking contiguous scores.

The mixed squares of such a plan are all alike and lie along a diagonal, so one strided view holds
them all. Planning that view again with lower bands leaves very few cells to test one by one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from attnmask._layout.cache import CACHE
from attnmask._layout.diagonals import Diagonals, clipped
from attnmask._layout.plan import diagonal_bands

COPY, FILL, TEST = range(3)


class Stroke(NamedTuple):
    """A strided view of one matrix, counted in elements, and what to do there."""

    action: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stencil: Diagonals | None = None


def _hide(view: Stroke, area: Diagonals, heights: tuple[int, ...], copy: bool) -> Iterator[Stroke]:
    """The strokes that mask each rectangle in `view`."""
    rows, pitch = area[0], view.strides[-2]
    heights = tuple(height for height in heights if 3 * height <= 2 * rows)

    def part(action: int, top: int, left: int, size: tuple[int, ...]) -> Stroke:
        return Stroke(
            action, view.offset + top * pitch + left, view.shape[:-2] + size, view.strides
        )

    if not heights:
        if copy:
            yield view._replace(action=COPY)
        yield view._replace(action=TEST, stencil=area)
        return
    mixed = []
    for band in diagonal_bands(*area, heights[0]):
        top, height = band.rows.start, band.rows.stop - band.rows.start
        for action, ranges in ((COPY, band.live if copy else ()), (FILL, band.dead)):
            for span in ranges:
                yield part(action, top, span.start, (height, span.stop - span.start))
        for span, _ in band.mixed:
            shift = top - span.start
            inner = clipped(height, span.stop - span.start, area[2] + shift, area[3] + shift)
            mixed.append((shift, top, inner))
    runs: list[tuple[int, Diagonals, list[int]]] = []  # equal rectangles in consecutive bands
    for shift, top, inner in sorted(mixed):
        if runs and runs[-1][:2] == (shift, inner) and runs[-1][2][-1] + heights[0] == top:
            runs[-1][2].append(top)
        else:
            runs.append((shift, inner, [top]))
    for shift, inner, tops in runs:
        stack = part(TEST, tops[0], tops[0] - shift, (len(tops), *inner[:2]))
        strides = (*view.strides[:-2], heights[0] * (pitch + 1), pitch, 1)
        yield from _hide(stack._replace(strides=strides), inner, heights[1:], False)


def strokes(area: Diagonals, heights: tuple[int, ...], copy: bool) -> tuple[Stroke, ...]:
    """Strokes for a row-major matrix, planned with bands of each of `heights` in turn."""
    key = (area, heights, copy)
    result: tuple[Stroke, ...] | None = CACHE.get(key)
    if result is None:
        result = tuple(_hide(Stroke(TEST, 0, area[:2], (area[1], 1)), area, heights, copy))
        CACHE.keep(key, result, 400 * len(result))
    return result
