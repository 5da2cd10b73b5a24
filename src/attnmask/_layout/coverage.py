"""Checks that a mask's data and positions fit a sequence, as far as shapes and host values show."""

from typing import Any

import numpy as np

from attnmask._arrays import compiling, extremes
from attnmask._formula.code import Demand
from attnmask._formula.leaves import LIMIT, thaw
from attnmask._layout.vectors import Placed, Vectors, extent, is_host


def check_positions(grid: Placed) -> None:
    """Refuse `q_positions` and `kv_positions` that are not one for each token."""
    q, kv = grid.values[:2]
    for name, array, length in (("q", q, grid.q_len), ("kv", kv, grid.kv_len)):
        if array is not None and array.shape[-1] != length:
            raise ValueError(
                f"{name}_positions has {array.shape[-1]} entries but {name}_len is {length}; "
                "give one position for each token"
            )
    if q is None and grid.code.relates:
        raise ValueError("this mask depends on the queries, so .at needs q_positions too")


def check_offset(grid: Placed, offset: Any) -> None:
    """Refuse an offset that takes the last query beyond the range of positions."""
    if type(offset) is not int:
        offset = thaw(offset)
        offset = extremes(offset)[1] if type(offset) is np.ndarray else None
    if type(offset) is type(grid.q_len) is int and not compiling() and offset + grid.q_len > LIMIT:
        raise ValueError(
            f"positions must stay below 2**30, but {grid.q_len} queries from offset {offset} pass "
            "it; subtract the same amount from the positions of the queries and the keys"
        )


def check_coverage(grid: Placed) -> bool:
    """Refuse data that does not cover the sequence. False if that cannot be told on the host."""
    covered, code, vectors = True, grid.code, None
    # Queries that end with the keys, the usual case, are covered by data for just those keys.
    usual = grid.offset is not None and grid.static and grid.offset + grid.q_len == grid.kv_len
    for demand in code.demands:
        _, source, step = demand
        if step[0] in ("fits", "from_end"):
            _check_lengths(grid, demand)
        elif not usual or code.sides[source][1] or extent(step, grid.values) != grid.kv_len:
            vectors = vectors or (Vectors(grid) if grid.static else None)
            covered = _check_extent(grid, demand, vectors) and covered
    return covered


def _check_lengths(grid: Placed, demand: Demand) -> None:
    op, leaf = demand.step
    if op == "from_end" and grid.start("k") is None:
        raise ValueError(
            f'{demand.pattern}(side="left") counts from the last key, which kv_positions hide; '
            "pass the valid flags of the whole sequence instead"
        )
    if op == "fits" and not grid.formula.placement and grid.static and is_host(grid.values[leaf]):
        _, most = extremes(np.asarray(grid.values[leaf]))
        if most > grid.kv_len:
            raise ValueError(
                f"{demand.pattern} has lengths that reach {most} tokens but there are only "
                f"{grid.kv_len} keys; correct them, or place a part of the sequence with .at"
            )


def _check_extent(grid: Placed, demand: Demand, vectors: Vectors | None) -> bool:
    (axis, steps), placed = grid.code.sides[demand.source], bool(grid.formula.placement)
    size, length = extent(demand.step, grid.values), grid.kv_len if axis == "k" else grid.q_len
    start, known = None if steps else grid.start(axis), True
    if start is not None:
        least = most = start + length
    else:
        index = None if vectors is None else vectors.side(demand.source)
        if index is None or not index.size:
            return False
        first, last = extremes(index)
        known, most = first >= 0, last + 1
        least = most if placed or len(index) == 1 else int(index.max(axis=-1).min()) + 1
    if most > size or (not placed and least < size):
        tokens = size if placed else size + length - (most if most > size else least)
        remedy = "to use a part of it, place that with .at"
        if size == 1 and demand.pattern == "from_dense":
            remedy = "if one column stands for every key, broadcast it to them first"
        raise ValueError(
            f"{demand.pattern} covers {tokens} tokens, but the "
            f"{'keys' if axis == 'k' else 'queries'} span {most if placed else length}. Its "
            "data is indexed by position, so it must cover the whole sequence, cache included; "
            f"{remedy}"
        )
    return known
