"""A mask in a notebook: its expression above a picture, as HTML that needs no other library."""

from html import escape
from typing import Any

import numpy as np

from attnmask._arrays import to_host
from attnmask._formula.code import lower
from attnmask._formula.leaves import LIMIT, thaw
from attnmask._layout.tiles import MIXED, VISIBLE
from attnmask._layout.vectors import extent
from attnmask._masks.mask import Mask, home_of, place, unpack
from attnmask._masks.overview import overview

COLOURS = ("#e4e4e4", "#74b3dc", "#005c94")  # by state; they differ in lightness as well as in hue

_ENTRIES, _BATCH_ROWS, _CHARACTERS, _PIXELS = 64, 4, 500, 192
USUAL_TOKENS, _MOST_TOKENS = 16, 1 << 21


def html(mask: Mask) -> str:
    """Never raises: a mask that cannot be drawn, such as a traced one, shows the reason instead."""
    try:
        picture = _picture(mask)
    except Exception as error:
        picture = f"<small>Not drawn: {_code(str(error))}</small>"
    return f"<div>{_code(repr(mask))}<br>{picture}</div>"


def _code(text: str) -> str:
    """Text that neither the browser nor MathJax will interpret."""
    short = text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + " ..."
    return f"<code>{escape(short)}</code>"


def _picture(mask: Mask) -> str:
    q_len, kv_len = fitting_size(mask)
    if max(q_len, kv_len) > _MOST_TOKENS:
        raise ValueError(f"it spans {kv_len} keys; use .show or attnmask.plot.mask")
    grid = place(mask, q_len, kv_len)
    batch = 1 if grid.batch is None else grid.batch
    view = overview(grid, home_of(grid), range(min(batch, _BATCH_ROWS)), _ENTRIES)
    caption = [f"{q_len} queries (down) x {kv_len} keys (across)"]
    if grid.batch is not None:
        caption.append(f"{len(view.states)} of {batch} batch rows")
    for state in np.unique(view.states)[::-1]:
        caption.append(f'<span style="color:{COLOURS[state]}">&#9632;</span> {view.names[state]}')
    return f"{' '.join(map(_svg, view.states))}<br><small>{', '.join(caption)}</small>"


def _svg(states: np.ndarray) -> str:
    rows, columns = states.shape
    scale = min(16, _PIXELS // max(rows, columns, 1))
    paths = [(COLOURS[0], f"M0 0h{columns}v{rows}H0z")]
    for state in (MIXED, VISIBLE):
        y, x = np.nonzero(np.diff(states == state, axis=1, prepend=False, append=False))
        runs = zip(y[::2], x[::2], x[1::2], strict=True)
        paths.append((COLOURS[state], "".join(f"M{a} {top}H{b}v1H{a}z" for top, a, b in runs)))
    if scale >= 8:
        paths.append(("none", "".join(f"M0 {y}H{columns}" for y in range(1, rows))))
        paths.append(("none", "".join(f"M{x} 0V{rows}" for x in range(1, columns))))
    lines = f' stroke="#fff" stroke-opacity=".5" stroke-width="{1 / scale:.3}"'
    body = "".join(f'<path fill="{fill}"{lines * (fill == "none")} d="{d}"/>' for fill, d in paths)
    return (
        f'<svg role="img" aria-label="attention mask" width="{columns * scale}" '
        f'height="{rows * scale}" viewBox="0 0 {columns} {rows}" shape-rendering="crispEdges" '
        f'style="margin:4px 8px 0 0">{body}</svg>'
    )


def fitting_size(mask: Mask) -> tuple[int, int]:
    """The queries and keys that a mask's data covers, or else enough to show its pattern."""
    formula, leaves = unpack(mask)
    values = [thaw(leaf) for leaf in leaves]
    covered, scale = _spans(formula.program, values)
    known = covered.get("k", covered.get("q"))
    if formula.placement == "positions":
        q, kv = values[:2]
        kv_len = kv.shape[-1] if kv is not None else known or _greatest(q) + 1
        return (kv_len if q is None else q.shape[-1]), kv_len
    if formula.placement == "offset":
        offset = _greatest(values[0])
        kv_len = known or max(scale, offset + USUAL_TOKENS // 2)
        return max(1, covered.get("q", kv_len) - offset), kv_len
    kv_len = scale if known is None else known
    return -(-kv_len // 4) if formula.placement == "end" else covered.get("q", kv_len), kv_len


def _spans(program: Any, values: list[Any]) -> tuple[dict[str, int], int]:
    """How many tokens the data covers on each axis, and a length that fits the constants."""
    code = lower(program)
    covered: dict[str, int] = {}
    longest: dict[str, int] = {}
    for demand in code.demands:
        (axis, steps), (op, operand) = code.sides[demand.source], demand.step
        if op == "fits":
            longest[axis] = max(longest.get(axis, 0), _greatest(values[operand]))
        elif op != "from_end":
            tokens = extent(demand.step, values)
            for name, x in reversed(steps):  # undo what was done to the position
                tokens = tokens * x if name == "div" else tokens - x if name == "add" else tokens
                tokens += _greatest(values[x]) if name == "minus" else 0
            if not any(name in ("take", "mod") for name, _ in steps):
                covered[axis] = min(covered.get(axis, tokens), tokens)
    sizes = [
        _greatest(values[x]) if op == "value" else abs(x)
        for _, steps in code.sides
        for op, x in steps
        if op in ("value", "const", "add", "div", "mod")
    ]
    scale = max([USUAL_TOKENS, *[min(4 * size, _MOST_TOKENS) for size in sizes if size < LIMIT]])
    return longest | covered, scale


def _greatest(value: Any) -> int:
    return int(np.max(to_host(value), initial=0))
