"""What the hand-written GPU kernels are given: a formula as source text, its vectors and tiles.

The text is an expression in C and in Triton alike. It may use the row `i` and the column `j`,
the first row `top` and column `left` of a tile, and the arguments in `Inputs`.
"""

from typing import NamedTuple

from attnmask._arrays import Array, memoized, target_of
from attnmask._formula.code import run
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import Tiles
from attnmask._layout.vectors import Vectors

HEIGHT, WIDTH = 64, 256  # of a tile
AXES = 5
_LONGEST = 128  # instructions; parsers limit how deeply an expression nests


class Source(NamedTuple):
    """Whether a cell is visible, and the state of a tile."""

    cell: str
    tile: str


class Inputs(NamedTuple):
    """The mask's arguments. Kernels move `sides` and `tiles` to their batch row before use."""

    sides: Array  # int64 (batch, sides, span)
    tiles: Array  # int8 (batch, tile rows, across)
    sides_step: int  # from one batch row to the next
    tiles_step: int
    span: int
    across: int
    low: int
    high: int


# Causal masks and windows need no arrays, and so no launch but the kernel's own.
_DIAGONALS = Source(
    "(j - i >= low) & (j - i <= high)",
    f"1 * ((left - top + {WIDTH - 1} >= low) & (left - top - {HEIGHT - 1} <= high))"
    f" + 1 * ((left - top - {HEIGHT - 1} >= low) & (left - top + {WIDTH - 1} <= high))",
)


def can_serve(scores: Array, grid: Grid) -> bool:
    """Whether the mask is made of comparisons alone, as all but two of the patterns are."""
    code = grid.instructions
    plain = all(isinstance(step, str) or step[0] == "cmp" for step in code)
    return plain and len(code) <= _LONGEST and scores.ndim <= AXES and 0 not in scores.shape


@memoized
def _source(code: tuple[object, ...], axes: tuple[str, ...]) -> Source:
    def term(kind: str, op: str, *sides: int) -> str:
        tokens = {"q": "i", "k": "j", "": "i * 0"}
        a, b = (f"load(sides + {side} * span + {tokens[axes[side]]})" for side in sides)
        return f"({a} {op} {b})"

    cell = run(code, term, "(i >= 0)", "({} & {})".format, "({} | {})".format, "({} == 0)".format)
    return Source(cell, f"load(tiles + top // {HEIGHT} * across + left // {WIDTH})")


def inputs(grid: Grid, scores: Array) -> tuple[Source, Inputs]:
    """A mask as kernels read it, made beside `scores`."""
    target = target_of(scores)
    xp, device = target.xp, target.device
    if grid.diagonals is not None:
        low, high = (max(-grid.q_len, min(grid.kv_len, end)) for end in grid.diagonals)
        sides, tiles = (xp.empty(1, dtype=dtype, device=device) for dtype in (xp.int64, xp.int8))
        return _DIAGONALS, Inputs(sides, tiles, 0, 0, 0, 0, low, high)  # neither array is read
    vectors = Vectors(grid, target)
    tiles = Tiles(vectors, HEIGHT, WIDTH).all()
    batch, down, across = tiles.shape
    span, code = max(down * HEIGHT, across * WIDTH), grid.instructions
    sides = xp.zeros((batch, len(vectors.sides), span), dtype=xp.int64, device=device)
    for index in sorted({side for step in code if not isinstance(step, str) for side in step[2:]}):
        vector = vectors.side(index)
        sides[:, index, : vector.shape[1]] = vector
    sides_step, tiles_step = (len(vectors.sides) * span, down * across) if batch > 1 else (0, 0)
    source = _source(code, tuple(axis for axis, _ in vectors.sides))
    return source, Inputs(
        sides, xp.reshape(tiles, (-1,)), sides_step, tiles_step, span, across, 0, 0
    )


def five_axes(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
    """A shape or strides, with axes added after the batch."""
    keep = 1 if len(values) > 2 else 0
    return (*values[:keep], *[filler] * (AXES - len(values)), *values[keep:])
