"""A splash mask that computes each block when it is asked for. Importing this imports JAX."""

from typing import Any

import numpy as np
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as splash

from attnmask._arrays import HOST
from attnmask._layout.cells import cells
from attnmask._layout.factors import empty_rows
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import HIDDEN, VISIBLE, Tiles
from attnmask._layout.vectors import Vectors
from attnmask.export._cells import own_keys, paired, refuse_stranded


class BlockReader(splash.Mask):
    """Splash asks for every block, so those that the tiles decide cost no cells."""

    def __init__(self, grid: Grid, size: int) -> None:
        self._vectors, self._size = Vectors(grid, HOST), size
        self._states = Tiles(self._vectors, size, size).all()[0]
        self._empty = empty_rows(self._vectors)
        refuse_stranded(grid, self._empty, paired(grid))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._vectors.grid.q_len, self._vectors.grid.kv_len)

    def __getitem__(self, idx: Any) -> np.ndarray:
        if len(idx) != 2 or not all(isinstance(s, slice) and s.step in (None, 1) for s in idx):
            raise NotImplementedError(f"a splash mask takes two plain slices, got {idx}")
        spans = [range(length)[part] for length, part in zip(self.shape, idx, strict=True)]
        tiles = tuple(slice(s.start // self._size, -(-s.stop // self._size)) for s in spans)
        states = set(self._states[tiles].ravel().tolist())
        block = np.full([len(span) for span in spans], states == {VISIBLE})
        if states not in ({VISIBLE}, {HIDDEN}):
            block |= cells(self._vectors, *idx)[0]
        empty = self._empty[0, idx[0]]
        if empty.any():
            block |= own_keys(self._vectors, *idx)[0] & empty[:, None]
        return block
