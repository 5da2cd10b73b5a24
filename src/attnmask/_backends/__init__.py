"""How each library runs the operations. `portable` is the array API form; the rest are shortcuts.

A backend is a module with these functions, whose arguments have already been checked:

    build(grid, target)                   bool (q, kv), or (batch, 1, q, kv)
    bias(grid, target, dtype, fill)       the same shape, with 0 and `fill`
    apply(scores, grid, fill, out)        `out` is None, `scores` itself, or does not overlap it
    softmax(scores, grid, out)
    attention(q, k, v, grid, scale)       (batch, heads, tokens, width); gives (output, lse)
    merge(outputs, lses)                  gives (output, lse)
    check_out(scores, out)                raises if `out` cannot be written to
"""

from typing import Any

from attnmask._backends import on_numpy, portable


def backend_for(library: str) -> Any:
    """The backend of a library, imported on first use."""
    if library == "numpy":
        return on_numpy
    if library == "torch":
        import attnmask._backends.on_torch as on_torch

        return on_torch
    if library == "jax":
        import attnmask._backends.on_jax as on_jax

        return on_jax
    if library == "cupy":
        import attnmask._backends.on_cupy as on_cupy

        return on_cupy
    if library == "dask":
        import attnmask._backends.on_dask as on_dask

        return on_dask
    return portable
