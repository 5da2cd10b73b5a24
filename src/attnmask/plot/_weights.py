"""The picture of attention weights, held against a mask."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, PowerNorm, to_rgb
from matplotlib.figure import Figure

from attnmask._arrays import Array, to_host
from attnmask._masks.mask import Mask, home_of, place
from attnmask._masks.notebook import COLOURS
from attnmask._masks.overview import Steps, overview, pool, steps_for
from attnmask._ops.inputs import check_batch, floats
from attnmask.plot._canvas import LEAK, index_within, legend, mark, paint, panels
from attnmask.plot._labels import axis_labels

_ENTRIES = 128
_HIDDEN, _BROKEN = "#cfcfcf", "#000000"
_SHADES = LinearSegmentedColormap.from_list("weight", ["white", *COLOURS[1:]])


def weights(
    weights: Array,
    mask: Mask,
    *,
    tokens: Any = None,
    q_tokens: Any = None,
    row: int = 0,
    heads: Iterable[int] | None = None,
    figure: Any = None,
) -> Figure:
    """Draw attention weights, a panel per head. Any weight on a hidden cell is orange.

    >>> figure = am.plot.weights([[0.999999, 1e-6], [0.5, 0.5]], am.causal())
    >>> figure.axes[0].get_title()
    'up to 1e-06 on 1 hidden cell'

    Args:
        weights: `(q, kv)`, `(heads, q, kv)` or `(batch, heads, q, kv)`, from any backend. If the
            mask has several batch rows, three axes are `(batch, q, kv)`.
        row: the batch row to draw.
        heads: the heads to draw. By default, all.
        tokens, q_tokens, figure: as for `plot.mask`.

    A long sequence is drawn in blocks, each with its greatest weight, so no leak is averaged away.
    """
    array, _ = floats("weights", weights)
    if not 2 <= array.ndim <= 4:
        raise ValueError(
            "weights must be (q, kv), (heads, q, kv) or (batch, heads, q, kv), got shape "
            f"{tuple(array.shape)}; pass one layer's weights"
        )
    grid = place(mask, *array.shape[-2:])
    shape, batched = (grid.q_len, grid.kv_len), grid.batch not in (None, 1)
    if batched:
        check_batch(grid, "weights", array.shape, 3)
    array = array[:, None, ...] if batched and array.ndim == 3 else array
    array = array[(None,) * (4 - array.ndim) + (...,)]
    row, count = index_within("row", row, array.shape[0]), array.shape[1]
    if not isinstance(heads, Iterable | None):
        raise TypeError(
            f"heads must be a list of indices, got {heads!r}; for one, pass [{heads!r}]"
        )
    heads = range(count) if heads is None else [index_within("heads", h, count) for h in heads]
    labels = axis_labels(tokens, q_tokens, shape, row)
    title = repr(mask) + f", batch row {row}" * (array.shape[0] > 1)
    result, axes = panels(figure, len(heads), shape, labels != (None, None), [title], aside=0.8)

    visible = overview(grid, home_of(grid), [row], max(shape)).states[0] > 0
    steps = steps_for(shape, _ENTRIES)
    views = [_head(to_host(array[row, head, :, :]), visible, steps) for head in heads]
    top = max(np.max(shown, where=np.isfinite(shown), initial=0) for shown, _, _ in views)
    scale = ScalarMappable(PowerNorm(0.5, 0, top or 1), _SHADES)
    hidden = ~pool(np.logical_or, visible, steps)
    for panel, head, (shown, leaks, verdict) in zip(axes, heads, views, strict=True):
        rgb = scale.to_rgba(np.nan_to_num(shown, posinf=0))[..., :3]
        rgb[hidden], rgb[~np.isfinite(shown)], rgb[leaks] = map(to_rgb, (_HIDDEN, _BROKEN, LEAK))
        paint(panel, rgb, steps, shape, labels)
        mark(panel, leaks, steps)
        words = [f"head {head}"] * (count > 1) + [verdict] * bool(verdict)
        panel.set_title("\n".join(words), fontsize=8, weight="bold" if verdict else "normal")
    result.colorbar(scale, ax=axes, label="weight", shrink=0.6, aspect=30)
    entries = [(_HIDDEN, "hidden, weight 0"), (LEAK, "hidden, but has weight")]
    broken = not all(np.isfinite(shown).all() for shown, _, _ in views)
    legend(result, entries + [(_BROKEN, "NaN or inf")] * broken, steps)
    return result


def _head(
    values: np.ndarray, visible: np.ndarray, steps: Steps
) -> tuple[np.ndarray, np.ndarray, str]:
    """Each block's greatest visible weight, the blocks that leak, and the leak in words."""
    values = np.abs(values.astype(np.promote_types(values.dtype, np.float32), copy=False))
    leaks = ~visible & (values != 0)
    count = int(np.count_nonzero(leaks))
    with np.errstate(invalid="ignore"):
        worst = np.max(values, where=leaks, initial=0)
        shown = pool(np.maximum, np.where(visible, values, 0), steps)
    verdict = f"up to {worst:.2g} on {count} hidden cell{'s' * (count > 1)}" if count else ""
    return shown, pool(np.logical_or, leaks, steps), verdict
