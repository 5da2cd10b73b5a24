"""Attention for accelerators: bands of queries, each with its live keys, as one batched product.

The host works out only how many tiles of keys the bands need. Which tiles those are is found on the
device, so no plan is uploaded, no value is read back, and the operations do not multiply with the
length. Bands go into two stacks by width, so that a few global queries do not widen all the rest.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import Array, Target, target_of
from attnmask._backends import blocks, portable
from attnmask._layout.cache import CACHE
from attnmask._layout.cells import cells, evaluate, with_checked_functions
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import HIDDEN, Tiles
from attnmask._layout.vectors import Vectors

_TILE = 128  # keys per tile, and the rows of the lowest band
_WORTH = 0.4  # above this share of all cells, copying keys costs more than skipping saves


class Sizes(NamedTuple):
    """The rows of a band, and each stack's number of bands and of tiles per band."""

    height: int
    stacks: tuple[tuple[int, int], ...]


class Stack(NamedTuple):
    """Bands of one width. Indices count tokens through all the rows of the mask's batch."""

    queries: Array  # (bands, rows)
    keys: Array  # (bands, columns)
    visible: Array  # (bands, rows, columns)


def _live_counts(vectors: Vectors, height: int) -> np.ndarray:
    """Each band's live tiles, most first. Device data counts as live, so these are upper bounds."""
    return np.sort((Tiles(vectors, height, _TILE).all() != HIDDEN).sum(axis=-1), axis=None)[::-1]


def _measure(grid: Grid) -> Sizes | None:
    vectors, height = Vectors(grid), min(_TILE, grid.q_len)
    counts = _live_counts(vectors, height)
    if not counts[0]:
        return Sizes(height, ())
    if (taller := int(np.median(counts)) // 4) > 1:  # so that each key is copied only a few times
        height = min(taller * _TILE, grid.q_len)
        counts = _live_counts(vectors, height)
    counts, wide = np.maximum(counts, 1), np.arange(len(counts))
    tiles = wide * counts[0] + (len(counts) - wide) * counts
    best = int(tiles.argmin())
    if tiles[best] * height * _TILE > _WORTH * (grid.batch or 1) * grid.q_len * grid.kv_len:
        return None
    stacks = ((best, int(counts[0])), (len(counts) - best, int(counts[best])))
    return Sizes(height, stacks if best else stacks[1:])


def sizes_of(grid: Grid) -> Sizes | None:
    """How to stack a mask: no stacks if it hides everything, and None if it hides too little."""
    if not grid.static:
        return None
    key = grid.key and ("stacks", grid.key)
    (sizes,) = CACHE.get(key) or CACHE.keep(key, (_measure(grid),), 256 * len(grid.formula.program))
    return sizes


class Stacks:
    """The stacks of one call, and the ways into and out of them."""

    def __init__(self, grid: Grid, sizes: Sizes, target: Target) -> None:
        self.grid, self.sizes, self.xp = grid, sizes, target.xp
        self._vectors, xp = Vectors(grid, target), target.xp
        states = Tiles(self._vectors, sizes.height, _TILE).all()
        self._batch, self._bands = states.shape[:2]
        self._dead = xp.astype(xp.reshape(states, (-1, states.shape[2])) == HIDDEN, xp.int8)
        self._order = xp.argsort(xp.sum(self._dead, axis=1), stable=True)  # widest band first

    def __iter__(self) -> Iterator[Stack]:
        xp, height, first = self.xp, self.sizes.height, 0
        steps = xp.arange(max(height, _TILE), device=self._vectors.target.device)
        for count, width in self.sizes.stacks:
            bands, first = self._order[first : first + count], first + count
            tiles = xp.argsort(xp.take(self._dead, bands, axis=0), axis=1, stable=True)[:, :width]
            rows = (bands % self._bands * height)[:, None] + steps[:height]
            columns = xp.reshape(tiles[:, :, None] * _TILE + steps[:_TILE], (count, -1))
            yield self._stack((bands // self._bands)[:, None], rows, columns)

    def _stack(self, batch: Array, rows: Array, columns: Array) -> Stack:
        """Rows and columns that overhang the sequence wrap round, and are hidden."""
        vectors, grid = self._vectors, self.grid
        inside = (rows < grid.q_len)[:, :, None] & (columns < grid.kv_len)[:, None, :]
        tokens = {"q": rows % grid.q_len, "k": columns % grid.kv_len, "": batch * 0}

        def pick(index: int) -> Array:
            axis, vector = vectors.sides[index][0], vectors.side(index)
            part = vector[batch % vector.shape[0], tokens[axis]]
            return part[:, :, None] if axis == "q" else part[:, None, :]

        def look_up(leaf: int, q: Array, k: Array) -> Array:
            table = vectors.leaf(leaf)
            return (
                table[q, k] if table.ndim == 2 else table[batch[..., None] % table.shape[0], q, k]
            )

        visible = inside & evaluate(with_checked_functions(vectors), pick, look_up)
        return Stack(batch * grid.q_len + tokens["q"], batch * grid.kv_len + tokens["k"], visible)

    def by_token(self, x: Array) -> Array:
        """`(batch, heads, tokens, width)` with tokens first. A batch that shares one mask joins
        the heads."""
        xp = self.xp
        x = xp.permute_dims(xp.reshape(x, (self._batch, -1, *x.shape[2:])), (0, 2, 1, 3))
        return xp.reshape(x, (-1, *x.shape[2:]))

    def take(self, by_token: Array, indices: Array) -> Array:
        """The `(bands, heads, tokens, width)` array of a stack's queries or keys."""
        xp = self.xp
        x = xp.take(by_token, xp.reshape(indices, (-1,)), axis=0)
        return xp.permute_dims(xp.reshape(x, (*indices.shape, *x.shape[1:])), (0, 2, 1, 3))

    def join(self, parts: list[Array], q: Array) -> Array:
        """Each stack's result for its queries, back in the order of `q`."""
        xp = self.xp
        x = xp.take(xp.concat(parts), xp.argsort(self._order), axis=0)
        x = xp.reshape(x, (self._batch, self._bands, *x.shape[1:]))
        x = xp.reshape(xp.permute_dims(x, (0, 2, 1, 3, 4)), (*q.shape[:2], -1, x.shape[-1]))
        return x[:, :, : q.shape[2], :]


def attention(
    q: Array,
    k: Array,
    v: Array,
    grid: Grid,
    scale: float,
    attend: Callable[..., Any] = blocks.attend,
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `attend` serves one stack, as `blocks.attend` does."""
    target, sizes = target_of(q), sizes_of(grid)
    xp = target.xp
    if sizes is None:
        output, lse = attend(xp, q, k, v, cells(Vectors(grid, target)), scale)
        return xp.astype(output, q.dtype, copy=False), lse
    if not sizes.stacks:
        return portable.nothing_seen(q, k, v)
    stacks, outputs, lses = Stacks(grid, sizes, target), [], []
    tables = [stacks.by_token(x) for x in (q, k, v)]
    for queries, keys, visible in stacks:
        output, lse = attend(xp, *map(stacks.take, tables, (queries, keys, keys)), visible, scale)
        outputs.append(xp.astype(output, q.dtype, copy=False))
        lses.append(lse[..., None])
    return stacks.join(outputs, q), stacks.join(lses, q)[..., 0]
