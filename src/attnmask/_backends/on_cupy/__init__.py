"""CuPy: the array API forms on the input's device, or on request kernels of our own.

CuPy allocates and launches on the current device, whatever its operands, so every entry point
makes the input's device current. Launches go to that device's current stream.
"""

import functools

from attnmask._arrays import Array, Target, bits_of, entered, target_of
from attnmask._backends import kernel_inputs, portable, stacked
from attnmask._backends.arguments import Memory, check_distinct_cells, check_overlap
from attnmask._backends.on_cupy import kernels
from attnmask._backends.switch import chosen
from attnmask._layout.grid import Grid


def build(grid: Grid, target: Target) -> Array:
    with entered(target):
        return portable.build(grid, target)


def check_out(scores: Array, out: Array) -> None:
    check_distinct_cells(out.shape, out.strides)
    if out is not scores:
        check_overlap(*[Memory(x.data.ptr, x.shape, x.strides, x.itemsize) for x in (scores, out)])


def _by_kernel(scores: Array, grid: Grid) -> bool:
    return chosen("kernels") and kernel_inputs.can_serve(scores, grid)


def apply(scores: Array, grid: Grid, fill: float, out: Array) -> Array:
    """Selects among integers of the same size, as `cupy.where` has no loop for bfloat16."""
    bits = f"i{scores.itemsize}"
    filler = bits_of(fill, scores.dtype)[()]
    with entered(target_of(scores)):
        if _by_kernel(scores, grid):
            return kernels.apply(scores, grid, int(filler), out)
        xp, visible = portable.visible_in(scores, grid)
        if out is scores:
            xp.copyto(out.view(bits), filler, where=~visible)
            return out
        selected = xp.where(visible, scores.view(bits), filler)
        return portable.deliver(selected.view(scores.dtype), out)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    with entered(target_of(scores)):
        return (kernels if _by_kernel(scores, grid) else portable).softmax(scores, grid, out)


attention = stacked.attention  # its caller, which also casts and reshapes, has entered the device
bias = functools.partial(portable.bias, apply=apply)
merge = portable.merge
