"""Apply, softmax and its backward as one Triton kernel: an engine for `autograd`.

A program walks a few rows tile by tile, and reads no hidden score. Indices are 64 bits wide.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import functools
import hashlib
import linecache
import math
from typing import Any

import torch
import triton
import triton.language as tl

from attnmask._arrays import Array
from attnmask._backends import kernel_inputs
from attnmask._backends.kernel_inputs import Source, five_axes
from attnmask._layout.grid import Grid

_ROWS = tl.constexpr(8)
_HEIGHT, _WIDTH = tl.constexpr(kernel_inputs.HEIGHT), tl.constexpr(kernel_inputs.WIDTH)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=128)
def _functions(source: Source) -> tuple[Any, Any]:
    """A formula as Triton functions. Triton reads their source back, so `linecache` gets it."""
    unpack = "    sides, tiles, span, across, low, high = mask\n"
    text = (
        f"def cell(mask, i, j):\n{unpack}    return {source.cell}\n"
        f"def tile(mask, top, left):\n{unpack}    return {source.tile}\n"
    ).replace("load(", "tl.load(")
    name = f"<attnmask {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["cell"]), triton.jit(scope["tile"])


@triton.jit
def _read(pointers, state, inside, mask, i, j, other, CELL: tl.constexpr):
    """A tile, with `other` in its hidden cells. Only a mixed tile is read cell by cell."""
    values = tl.full(pointers.shape, other, pointers.dtype.element_ty)
    if state == 2:
        values = tl.load(pointers, inside, values)
    elif state == 1:
        values = tl.load(pointers, inside & CELL(mask, i, j), values)
    return values


@triton.jit
def _rows(x, strides, b, g, h, i):
    return x + b * strides[0] + g * strides[1] + h * strides[2] + i * strides[3]


@triton.jit(do_not_specialize=["sides_step", "tiles_step", "span", "across", "low", "high", "fill"])
def _kernel(
    x, weights, out, x_strides, w_strides, o_strides, shape,
    sides, tiles, sides_step, tiles_step, span, across, low, high, fill,
    OPERATION: tl.constexpr, WIDE: tl.constexpr, CELL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    _, groups, heads, rows, columns = shape
    program, bands = tl.program_id(0).to(tl.int64), (rows + _ROWS - 1) // _ROWS
    matrix, first = program // bands, program % bands * _ROWS
    h, g, b = matrix % heads, matrix // heads % groups, matrix // heads // groups
    i, top = first + tl.arange(0, _ROWS)[:, None], first - first % _HEIGHT
    steps = tl.arange(0, _WIDTH)[None, :].to(tl.int64)
    x, out = _rows(x, x_strides, b, g, h, i), _rows(out, o_strides, b, g, h, i)
    weights = _rows(weights, w_strides, b, g, h, i)
    mask = (sides + b * sides_step, tiles + b * tiles_step, span.to(tl.int64), across, low, high)

    # First sweep: the softmax's sum, relative to the greatest score so far, or the gradient's pull.
    most, total = tl.full((_ROWS, 1), -float("inf"), WIDE), tl.zeros((_ROWS, 1), WIDE)
    shift = tl.zeros((_ROWS, 1), WIDE)
    if OPERATION == "softmax" or OPERATION == "backward":
        for left in range(0, columns, _WIDTH):
            j, state = left + steps, TILE(mask, top, left)
            inside, at = (i < rows) & (j < columns), x + j * x_strides[4]
            if state != 0:
                if OPERATION == "softmax":
                    scores = _read(at, state, inside, mask, i, j, -float("inf"), CELL).to(WIDE)
                    greater = tl.maximum(most, tl.max(scores, 1, keep_dims=True))
                    shift = tl.where(greater == -float("inf"), 0, greater)
                    total *= tl.exp(most - shift)
                    total += tl.sum(tl.exp(scores - shift), 1, keep_dims=True)
                    most = greater
                else:
                    grad = _read(at, state, inside, mask, i, j, 0, CELL).to(WIDE)
                    own = tl.load(weights + j * w_strides[4], inside, 0).to(WIDE)
                    total += tl.sum(grad * own, 1, keep_dims=True)

    for left in range(0, columns, _WIDTH):
        j, state = left + steps, TILE(mask, top, left)
        inside, at, to = (i < rows) & (j < columns), x + j * x_strides[4], out + j * o_strides[4]
        if state == 0:
            tl.store(to, fill, inside)
        elif OPERATION == "in place":
            if state == 1:
                tl.store(to, fill, inside & (CELL(mask, i, j) == 0))
        elif OPERATION == "apply":
            tl.store(to, _read(at, state, inside, mask, i, j, fill, CELL), inside)
        else:
            values = _read(at, state, inside, mask, i, j, 0, CELL).to(WIDE)
            if OPERATION == "softmax":
                result = tl.exp(values - shift) * (1 / tl.where(total == 0, 1, total))
            else:
                result = tl.load(weights + j * w_strides[4], inside, 0).to(WIDE) * (values - total)
            if state == 1:
                result = tl.where(CELL(mask, i, j), result, 0)
            tl.store(to, result, inside)


def _launch(operation: str, x: Array, weights: Array, out: Array, grid: Grid, fill: int) -> None:
    source, mask = kernel_inputs.inputs(grid, x)
    strides = [five_axes(tensor.stride(), 0) for tensor in (x, weights, out)]
    programs = math.prod(x.shape[:-2]) * -(-grid.q_len // _ROWS.value)
    wide = tl.float64 if x.dtype is torch.float64 else tl.float32
    arguments = (x, weights, out, *strides, five_axes(x.shape, 1), *mask, fill, operation, wide)
    with torch.cuda.device_of(x):
        _kernel[(programs,)](*arguments, *_functions(source))
    torch.autograd.graph.increment_version(out)


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    """Moves integers of the same size, so that every bit of a score and of `fill` is kept."""
    operation, bits = "in place" if out is scores else "apply", _BITS[scores.element_size()]
    out = scores.new_empty(scores.shape) if out is None else out
    filler = int(torch.tensor(fill, dtype=scores.dtype, device="cpu").view(bits))
    x = scores.view(bits)
    _launch(operation, x, x, out.view(bits), grid, filler)
    return out


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    out = scores.new_empty(scores.shape) if out is None else out
    _launch("softmax", scores, scores, out, grid, 0)
    return out


def softmax_backward(grad: Array, weights: Array, grid: Grid) -> Array:
    out = grad.new_empty(grad.shape)
    _launch("backward", grad, weights, out, grid, 0)
    return out
