"""Variable-length kernels: a flat run of tokens, cut into segments that attend within themselves.

In a segment the last query meets the last key, and a window counts keys besides the query's own.
"""

from typing import Any

import numpy as np

from attnmask._arrays import Array, Target, choose_target, entered, extremes
from attnmask._formula.formula import band_of
from attnmask._formula.leaves import whole_number
from attnmask._layout.factors import Factors, factors
from attnmask._layout.grid import Grid
from attnmask._layout.vectors import Vectors
from attnmask._masks.mask import Mask, home_of, place
from attnmask.export._cells import moved
from attnmask.export._segments import refuse, segments

_NAMES = {
    "flash": ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    "torch": ("cu_seq_q", "cu_seq_k", "max_q", "max_k"),
}


def to_varlen(
    mask: Mask,
    q_len: int,
    kv_len: int | None = None,
    *,
    batch: int | None = None,
    names: str = "flash",
    like: Array = None,
    xp: Any = None,
    device: Any = None,
) -> dict[str, Any]:
    """Keyword arguments for `flash_attn_varlen_func`; with `names="torch"`, for `varlen_attn`.

    >>> found = am.export.to_varlen(am.sliding_window(2) & am.same_document(lengths=[3, 2]), 5)
    >>> found["cu_seqlens_q"], found["max_seqlen_q"], found["causal"], found["window_size"]
    (array([0, 3, 5], dtype=int32), 3, True, (1, 0))

    The kernel takes all `batch * tokens` tokens, row after row, padding included. Pass `batch` if
    the mask has none. The lengths are made beside `like`, in `xp` on `device`, or beside the mask's
    data. Of data on a GPU, only `same_document(lengths=...)` or `(cu_seqlens=...)` can be used.
    """
    if names not in _NAMES:
        raise ValueError(f'names must be "flash" or "torch", got {names!r}')
    grid = place(mask, q_len, kv_len)
    rows = (grid.batch or 1) if batch is None else whole_number("batch", batch, 1)
    if grid.batch not in (None, 1, rows):
        raise ValueError(f"the mask has a batch of {grid.batch}, so batch cannot be {rows}")
    target, parts = choose_target(like, xp, device, home_of(grid)), factors(grid)
    if parts.other or (parts.low or 0) > 0 or (parts.high or 0) < 0:
        refuse("anything but documents, chunks, padding and a window around the query")
    with entered(target):
        if grid.static and grid.readable:
            cuts = segments(grid, parts, rows)
            longest = [extremes(x[1:] - x[:-1])[1] for x in cuts]
            q, k = [moved(x.astype(np.int32), target) for x in cuts]
        else:
            longest, xp = [grid.q_len] * 2, target.xp
            q, k = [xp.astype(x, xp.int32) for x in _from_bounds(grid, parts, rows, target)]
    found: dict[str, Any] = dict(zip(_NAMES[names], [q, k, *longest], strict=True))
    back, ahead = -1 if parts.low is None else -parts.low, -1 if parts.high is None else parts.high
    if names == "torch":
        return found | {"window_size": (back, ahead)}
    window = (-1, -1) if (back, ahead) == (-1, 0) else (back, ahead)
    return found | {"causal": ahead == 0, "window_size": window}


def _from_bounds(grid: Grid, parts: Factors, rows: int, target: Target) -> list[Array]:
    """Cuts from document bounds that cannot be read. Tokens after the last bound see no key."""
    atoms = [item for item in grid.formula.program if not isinstance(item, str)]
    names = [atom.name for atom in atoms if atom.keeps or band_of(atom.rule) is None]
    steps = [grid.code.sides[side][1] for side in parts.groups]
    whole = grid.q_len == grid.kv_len and grid.offset == 0 and "~" not in grid.formula.program
    if whole and not names and not parts.keys:
        return [target.xp.arange(rows + 1, device=target.device) * grid.q_len for _ in "qk"]
    if not whole or names != ["same_document"] or not steps or steps[0][0][0] != "bucket":
        raise ValueError(
            "the number of segments would depend on traced or GPU values, which are never read; "
            "give same_document its lengths= or cu_seqlens=, or keep the mask's data on the host"
        )
    xp, size = target.xp, grid.q_len
    bounds = Vectors(grid, target).leaf(steps[0][0][1])
    bounds = xp.where(bounds < 0, 0, xp.where(bounds > size, size, bounds))  # `clip` may read them
    bounds = xp.broadcast_to(bounds, (rows, bounds.shape[-1]))
    end = xp.full_like(bounds[:, :1], size)
    base = xp.arange(rows, dtype=bounds.dtype, device=target.device)[:, None] * size
    cuts = [xp.concat([bounds[:, 1:], rest, end], axis=1) + base for rest in (end, bounds[:, -1:])]
    return [xp.concat([base[0, :], xp.reshape(x, (-1,))]) for x in cuts]
