"""Masks as text: the expression that built one, and a grid of its cells."""

import numpy as np

from attnmask._arrays import Target, library_of
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import Leaf, thaw
from attnmask._layout.grid import Grid
from attnmask._masks.overview import overview

_PRECEDENCE = {"|": 0, "&": 1, "~": 2}
_ATOM = 3
_SUMMARY = 32  # signs a side, which fits any terminal


def _leaf(leaf: Leaf) -> str:
    value = thaw(leaf)
    if isinstance(value, np.ndarray) and value.size <= 64:
        return repr(value.tolist())
    if not library_of(value):
        return repr(value)
    return f"<{str(value.dtype).rpartition('.')[2]}{list(value.shape)}>"


def _operand(item: tuple[str, int], least: int) -> str:
    return item[0] if item[1] >= least else f"({item[0]})"


def expression(formula: Formula, leaves: Leaves) -> str:
    """The expression that builds a mask. Long or unreadable data shows its dtype and shape."""
    stack: list[tuple[str, int]] = []
    used = 2
    for item in formula.program:
        if not isinstance(item, str):
            shown = map(_leaf, leaves[used : used + item.leaves])
            stack.append((item.text.format(*shown), _ATOM))
            used += item.leaves
            continue
        op, right = item[-1], stack.pop()
        level = _PRECEDENCE[op]
        if op == "~":
            stack.append((f"~{_operand(right, level)}", level))
            continue
        left, right = (right, stack.pop()) if item[0] == "r" else (stack.pop(), right)
        stack.append((f"{_operand(left, level)} {op} {_operand(right, level + 1)}", level))
    if not formula.placement:
        return stack[0][0]
    names = ("q_positions", "kv_positions") if formula.placement == "positions" else ("offset",)
    given = [f"{n}={_leaf(x)}" for n, x in zip(names, leaves, strict=False) if x is not None]
    arguments = ", ".join(given) or "offset='end'"
    return f"{_operand(stack[0], _ATOM)}.at({arguments})"


class _Text(str):
    """A string that a prompt or a notebook shows as `print` would."""

    __slots__ = ()
    __repr__ = str.__str__


def _signs(states: np.ndarray) -> str:
    cells = np.array([b". ", b"+ ", b"# "]).take(states)
    return b"\n".join([row.tobytes()[:-1] for row in cells]).decode()


def grid(placed: Grid, home: Target, limit: int) -> str:
    """Lines of `#` and `.`, with a heading for each batch row; beyond `limit`, a summary."""
    fits = max(placed.q_len, placed.kv_len) <= limit
    batch = 1 if placed.batch is None else placed.batch
    view = overview(placed, home, range(min(batch, limit)), limit if fits else min(limit, _SUMMARY))
    blocks = [*map(_signs, view.states)]
    if placed.batch is not None:
        blocks = [f"batch row {row}\n{block}" for row, block in enumerate(blocks)]
    if batch > limit:
        blocks.append(f"and {batch - limit} more batch rows")
    if not fits:
        height, width = view.steps
        blocks.append(
            f"each sign is {height} x {width} cells: # visible, . hidden, + {view.names[1]}"
        )
    return _Text("\n\n".join(blocks))
