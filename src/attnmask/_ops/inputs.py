"""Checks of the arrays that operations take."""

import sys
from typing import Any

import numpy as np

from attnmask._arrays import Array, default_dtype, entered, kind_of, library_of, target_of
from attnmask._layout.grid import Grid


def floats(name: str, x: Any) -> tuple[Array, str]:
    """`x` as a floating array, and its library. Lists become NumPy, integers the default float."""
    if type(x) is np.ndarray and x.dtype.kind == "f":
        return x, "numpy"
    library = library_of(x)
    if library == "torch":
        if x.is_nested or x.layout is not sys.modules["torch"].strided:
            raise TypeError(f"{name} is a sparse or nested tensor; make it dense and padded first")
        dtype = x.dtype
        if dtype.is_floating_point:
            if dtype.itemsize == 1:
                raise TypeError(f"{name} is {dtype}, too narrow for scores; cast it to 16 bits")
            return x, library
    elif library in ("", "numpy"):
        if hasattr(x, "mask") or not (library or isinstance(x, (list, tuple, int, float))):
            raise TypeError(
                f"{name} must be a plain NumPy, torch, JAX, CuPy or array API array, or nested "
                f"lists; got {type(x).__name__}. Convert it first"
            )
        x, library = np.asarray(x), "numpy"
    elif library == "dask" and np.isnan(x.shape).any():
        raise ValueError(f"{name} has chunks of unknown size; call compute_chunk_sizes() first")
    target = target_of(x)
    kind = kind_of(target.xp, x.dtype)
    if kind == "real floating":
        return x, library
    if kind != "integral":
        raise TypeError(
            f"{name} must hold real numbers, got {x.dtype}; cast it to a floating dtype"
            + (", or if it is a mask, pass it to from_dense" if kind == "bool" else "")
        )
    with entered(target):
        return target.xp.astype(x, default_dtype(target, "real floating")), library


def same_place(name: str, x: Any, other: str, reference: Array) -> None:
    """Refuse an array from another library or device than `reference`."""
    if type(x) is type(reference) is np.ndarray:
        return
    library, wanted = library_of(x), library_of(reference)
    if library != wanted:
        raise TypeError(
            f"{name} is {f'a {library} array' if library else type(x).__name__} but {other} is a "
            f"{wanted} array; one operation takes arrays from one backend, so convert {name}"
        )
    if library not in ("numpy", "jax", "dask") and x.device != reference.device:
        raise ValueError(f"{name} is on {x.device} but {other} is on {reference.device}; move one")


def check_out(out: Any, scores: Array, backend: Any) -> None:
    """Refuse an `out` that cannot take the result as it is."""
    if out is not scores:
        same_place("out", out, "scores", scores)
        if out.shape != scores.shape:
            raise ValueError(
                f"out must have the shape of scores, {tuple(scores.shape)}, got {tuple(out.shape)}"
            )
        if out.dtype != scores.dtype:
            raise TypeError(
                f"out must have the result's dtype, {scores.dtype}, got {out.dtype}; "
                "pass an array of that dtype, or leave out= out"
            )
        if isinstance(out, np.ndarray) and (hasattr(out, "mask") or isinstance(out, np.matrix)):
            raise TypeError(f"out must be a plain array, got {type(out).__name__}; use np.asarray")
    backend.check_out(scores, out)


def check_batch(grid: Grid, name: str, shape: tuple[int, ...], least: int) -> None:
    """Refuse arrays whose axis 0 cannot meet the mask's batch."""
    if len(shape) < least:
        raise ValueError(
            f"the mask has a batch of {grid.batch}, so {name} needs at least {least} axes with the "
            f"batch first, got shape {tuple(shape)}; add the axis, or build the mask from one row"
        )
    if grid.batch != 1 and grid.batch != shape[0]:
        raise ValueError(
            f"the mask has a batch of {grid.batch} but axis 0 of {name} has {shape[0]} entries "
            f"(shape {tuple(shape)}); put the batch first, and do not fold heads into it"
        )
