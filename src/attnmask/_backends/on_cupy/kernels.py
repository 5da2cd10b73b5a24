"""Launches `kernels.cu`, specialised for a formula and a dtype."""

import functools
import math
from importlib import resources
from typing import Any

import numpy as np

from attnmask._arrays import Array, target_of
from attnmask._backends.kernel_inputs import HEIGHT, WIDTH, Source, five_axes, inputs
from attnmask._layout.grid import Grid

_LANES, _ROWS = 32, 4  # a warp takes a row, and a block this many rows
_BITS = {2: "short", 4: "int", 8: "long long"}
_FLOATS = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_HEADERS = {"__half": "#include <cuda_fp16.h>\n", "__nv_bfloat16": "#include <cuda_bf16.h>\n"}


def program(source: Source, operation: str, element: str) -> str:
    """The CUDA source of "APPLY", "IN_PLACE" or "SOFTMAX" on elements of a C type."""
    macros = {
        operation: "",
        "ELEMENT": element,
        "WIDE": "double" if element == "double" else "float",
        "CELL": source.cell,
        "TILE": source.tile.replace("//", "/"),
        "HEIGHT": HEIGHT,
        "WIDTH": WIDTH,
        "LANES": _LANES,
        "ROWS": _ROWS,
    }
    lines = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    body = resources.files("attnmask._backends.on_cupy").joinpath("kernels.cu").read_text("utf-8")
    return _HEADERS.get(element, "") + lines + body


@functools.lru_cache(maxsize=128)
def _kernel(source: Source, operation: str, element: str) -> Any:
    import cupy

    return cupy.RawKernel(program(source, operation, element), "masked")


def _launch(operation: str, element: str, x: Array, grid: Grid, fill: int, out: Array) -> Array:
    if out is None:
        out = target_of(x).xp.empty(x.shape, dtype=x.dtype)
    source, mask = inputs(grid, x)
    strides = [step // x.itemsize for array in (x, out) for step in five_axes(array.strides, 0)]
    numbers = map(np.int64, (*mask[2:], *five_axes(x.shape, 1), *strides, fill))
    blocks = -(-math.prod(x.shape[:-1]) // _ROWS)
    _kernel(source, operation, element)((blocks,), (_LANES, _ROWS), (x, out, *mask[:2], *numbers))
    return out


def apply(scores: Array, grid: Grid, fill_bits: int, out: Array) -> Array:
    operation = "IN_PLACE" if out is scores else "APPLY"
    return _launch(operation, _BITS[scores.itemsize], scores, grid, fill_bits, out)


def softmax(scores: Array, grid: Grid, out: Array) -> Array:
    return _launch("SOFTMAX", _FLOATS[scores.dtype.name], scores, grid, 0, out)
