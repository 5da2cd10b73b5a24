"""Arrays of cells for the frameworks, with a safe answer for rows that see no key."""

import sys
from typing import Any

import numpy as np

from attnmask._arrays import HOST, Array, Target, host_values, is_plain_tensor, library_of
from attnmask._backends import backend_for
from attnmask._layout.factors import empty_rows, is_reflexive
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors


def check_tensor(name: str, x: Any, least: int, shape: str) -> None:
    """Refuse all but a dense tensor with at least `least` axes."""
    if library_of(x) != "torch" or x.is_nested:
        got = "a nested one" if library_of(x) == "torch" else type(x).__name__
        raise TypeError(f"{name} must be a padded torch tensor, got {got}; convert it first")
    if x.ndim < least:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(x.shape)}")


def workplace(grid: Grid, like: Array, target: Target) -> Target:
    """Where to compute cells that are meant for `target`: in NumPy, if that needs no transfer."""
    if target.library == "torch":
        local = like.is_cpu and is_plain_tensor(like)
    else:
        local = isinstance(like, np.ndarray) or getattr(target.device, "platform", "") == "cpu"
    return HOST if local and grid.on_host else target


def moved(x: Array, target: Target) -> Array:
    """`x` on `target`, if it is NumPy. It must be the caller's to give away."""
    if not isinstance(x, np.ndarray):
        return x
    x = x if x.flags.carray else x.copy()
    if target.library == "torch" and target.device is not None:
        return sys.modules["torch"].from_numpy(x).to(target.device)
    return target.xp.asarray(x, device=target.device)


def built(grid: Grid, target: Target) -> Array:
    """A new `(batch or 1, q, kv)` array of all cells."""
    visible = backend_for(target.library).build(grid, target)
    return visible[None] if grid.batch is None else visible[:, 0]


def paired(grid: Grid) -> bool:
    """Whether the queries can be among the keys, which in cross-attention they are not."""
    return bool(grid.formula.placement or grid.q_len == grid.kv_len)


def own_keys(vectors: Vectors, rows: slice = slice(None), columns: slice = slice(None)) -> Array:
    """The cells in which a query meets its own key."""
    q, k = vectors.positions("q")[:, rows, None], vectors.positions("k")[:, None, columns]
    return (q == k) & (k >= 0)


def refuse_stranded(grid: Grid, empty: np.ndarray, own: bool) -> None:
    """Raise if one of the `empty` queries has no key of its own to fall back on."""
    if own and empty.any():
        vectors = Vectors(grid, HOST)
        q, k = (vectors.positions(axis) for axis in "qk")
        q, k = np.broadcast_to(q, empty.shape), np.broadcast_to(k, (len(empty), grid.kv_len))
        empty = empty & ~np.array([np.isin(a, b[b >= 0]) for a, b in zip(q, k, strict=True)])
    if empty.any():
        row, query = np.argwhere(empty)[0]
        raise ValueError(
            f"query {query} of batch row {row} sees no key, which this target turns into NaN or a "
            "mix of hidden values, and it has no key of its own to see instead. Leave one key "
            "visible, or use attnmask.attention, which gives zeros. If this is self-attention, say "
            "where the queries sit among the keys with mask.at(offset=...)"
        )


def show_own_keys(visible: np.ndarray, offset: int) -> None:
    """Let each row that sees no key see its own. The first row's is key `offset`."""
    own = np.einsum("bii->bi", visible[:, :, offset : offset + visible.shape[1]])  # a view
    if np.count_nonzero(own) < own.size:
        missing = ~own
        own[missing] = ~visible[missing].any(-1)


def answered(grid: Grid, target: Target, own: bool) -> Array:
    """All cells, with an empty row seeing its own key alone, if `own` says that it can have one."""
    visible = built(grid, target)
    own = own and (grid.formula.placement != "positions" or grid.values[0] is not None)
    offset = grid.offset if own else None
    among_keys = offset is not None and not (grid.static and offset + grid.q_len > grid.kv_len)
    if offset is not None and among_keys and target.library == "numpy":
        show_own_keys(visible, offset)
        return visible
    if among_keys and is_reflexive(grid):  # then the empty rows need not be found
        return visible | own_keys(Vectors(grid, target))
    empty = ~visible.any(-1)
    known = host_values(empty)
    if known is not None and not known.any():
        return visible
    if not among_keys:
        if known is None and grid.on_host:
            known = empty_rows(Vectors(grid, HOST))
        if known is not None:
            refuse_stranded(grid, known, own)
    if own:
        visible |= own_keys(Vectors(grid, target)) & empty[:, :, None]
    return visible
