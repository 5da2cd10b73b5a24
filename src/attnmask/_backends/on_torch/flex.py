"""A mask as FlexAttention's `BlockMask`: block lists from tiles, `mask_mod` from the formula."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from attnmask._arrays import HOST, Array, is_plain_tensor, target_of
from attnmask._layout.cells import cells, evaluate
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import MIXED, VISIBLE, Tiles
from attnmask._layout.vectors import Vectors

_LEAST_TOKENS = 2048
_LISTED = np.array([[MIXED], [VISIBLE]], np.int8)


def block_mask(grid: Grid, device: Any, size: tuple[int, int] = (128, 128)) -> BlockMask:
    """The `BlockMask` of a grid, in tiles of `size` queries and keys. No device value is read."""
    sample = torch.empty(0, device=device)
    target = target_of(sample)
    if grid.code.functions:  # a bad function fails here, not inside the compiler
        cells(Vectors(grid, target), slice(1), slice(1))
    on_host = sample.is_cpu and is_plain_tensor(sample) and grid.readable
    vectors = Vectors(grid, HOST if on_host and grid.static else target)
    states = Tiles(vectors, *size).all()[:, None]
    # As in torch's own tables, a tile that overhangs the sequence is never full.
    if grid.q_len % size[0]:
        states[..., -1, :] = states[..., -1, :].clip(max=MIXED)
    if grid.kv_len % size[1]:
        states[..., -1] = states[..., -1].clip(max=MIXED)
    lists = _lists_on_host(states) if isinstance(states, np.ndarray) else _lists(states)
    arguments: list[Any] = [(grid.q_len, grid.kv_len), *lists, size, _mask_mod(vectors)]
    return BlockMask(*arguments)


def _lists(states: torch.Tensor) -> Iterator[torch.Tensor]:
    """Counts and indices of the mixed and the full tiles, by row and then by column."""
    for view in (states, states.mT.contiguous()):
        for state in (MIXED, VISIBLE):
            yield (view == state).sum(-1, dtype=torch.int32)
            yield (view != state).view(torch.uint8).argsort(stable=True).int()


def _lists_on_host(states: np.ndarray) -> Iterator[torch.Tensor]:
    """The same without a sort. Entries past a row's count, which no kernel uses, are any column."""
    for view in (states, np.ascontiguousarray(states.mT)):
        size, width = view.size, view.shape[-1]
        found = (view.reshape(-1) == _LISTED).reshape(-1).nonzero()[0]  # the mixed, then the full
        edges = np.arange(0, 2 * size + 1, width)
        before = found.searchsorted(edges)
        counts = before[1:] - before[:-1]
        # Filling the tables is the main cost, so where both lists fit one row they share it.
        gap, most = counts.reshape(2, -1).max(axis=1, initial=0).tolist()
        gap = gap if gap + most <= width else size
        found -= edges[:-1].repeat(counts)
        edges[size // width :] += gap - size  # now where each list starts in `memory`
        memory = np.zeros(size + gap, np.int32)
        memory[np.arange(len(found)) + (edges - before)[:-1].repeat(counts)] = found
        counts = counts.astype(np.int32).reshape(2, *view.shape[:-1])
        for numbers, start in zip(counts, (0, gap), strict=True):
            yield torch.from_numpy(numbers)
            yield torch.from_numpy(memory[start : start + size].reshape(view.shape))


def _table(x: Array, dtype: torch.dtype, least: int = 1) -> torch.Tensor:
    """A new contiguous tensor: a compiled graph guards on strides, and on which inputs alias.

    On a CPU it is padded to powers of two, so that a few static shapes serve all lengths:
    Inductor's CPU kernel fails to compile, for some symbol names, if such a table is dynamic.
    """
    x = x[0] if x.shape[0] == 1 else x
    if isinstance(x, torch.Tensor):
        table = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    else:  # host data was checked to fit 32 bits
        table = torch.from_numpy(np.array(x, bool if dtype is torch.bool else np.int32, order="C"))
    if not (table.ndim and table.is_cpu and is_plain_tensor(table)):
        return table
    sizes = [*table.shape[:-1], max(table.shape[-1], least)]
    shape = tuple(1 << (size - 1).bit_length() for size in sizes)
    if shape != table.shape:
        values, table = table, table.new_zeros(shape)
        table[tuple(map(slice, values.shape))] = values
    torch._dynamo.mark_static(table)
    return table


class _Read(NamedTuple):
    """How `mask_mod` gets one side of a term. All text: Dynamo makes a changed int dynamic."""

    axis: str
    how: str  # "index": the token's index; "shift": that plus a table; "value" or "vector": a table
    table: str


def _how(vectors: Vectors, index: int) -> str:
    grid, (axis, steps) = vectors.grid, vectors.sides[index]
    if not axis:
        return "value"
    placement = grid.formula.placement
    listed = placement == "positions" and grid.values[axis == "k"] is not None
    if listed or any(op not in ("add", "within", "fits") for op, _ in steps):
        return "vector"
    return "shift" if steps or (placement and axis == "q") else "index"


def _mask_mod(vectors: Vectors) -> Callable[..., torch.Tensor]:
    """Every number is in a tensor, so masks of one form share one compiled graph."""
    grid = vectors.grid
    tables: dict[str, torch.Tensor] = {}

    def side(index: int) -> _Read:
        axis, how = vectors.sides[index][0], _how(vectors, index)
        if how == "index":
            return _Read(axis, how, "")
        twin = ("k", vectors.sides[index][1])  # queries and keys in the same places share a table
        if axis and not grid.formula.placement and grid.code.relates and twin in vectors.sides:
            index = vectors.sides.index(twin)
        name = f"side{index}"
        if name not in tables and how == "vector":
            tables[name] = _table(vectors.side(index), torch.int64, _LEAST_TOKENS)
        elif name not in tables:
            tables[name] = _table(vectors.side(index)[:, 0], torch.int64)
        return _Read(axis, how, name)

    def term(kind: str, what: Any, left: int, right: int) -> tuple[Any, ...]:
        if kind == "dense":
            table, what = vectors.leaf(what), f"dense{what}"
            tables[what] = _table(table if table.ndim == 3 else table[None], torch.bool)
        return (kind, what, side(left), side(right))

    code = tuple([i if isinstance(i, str) else term(*i) for i in grid.instructions])
    wide = grid.code.functions  # a user's function may multiply positions

    def mask_mod(b: Array, h: Array, q: Array, k: Array) -> torch.Tensor:
        def pick(read: Any) -> Array:
            token = q if read.axis == "q" else k
            if read.how == "index":
                return token.long() if wide else token
            table = tables[read.table]
            if read.how == "vector":
                return table[b, token] if table.ndim == 2 else table[token]
            value = table[b] if table.ndim else table
            return token + value if read.how == "shift" else value

        def look_up(name: Any, row: Array, column: Array) -> Array:
            table = tables[name]
            return table[b, row, column] if table.ndim == 3 else table[row, column]

        visible = evaluate(code, pick, look_up)
        return (q >= 0) == visible if isinstance(visible, bool) else visible  # type: ignore[no-any-return]

    return mask_mod
