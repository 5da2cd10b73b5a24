"""A loop over the tiles that are not hidden, whose length is decided on the device.

Every step takes the same number of tiles, from any batch rows and bands, so one small program
serves all lengths and all values of the mask's data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from attnmask._arrays import Array
from attnmask._backends.on_jax import rolled
from attnmask._backends.on_jax.sharding import TRACED, Machine, greatest, varying_like
from attnmask._layout.cells import evaluate
from attnmask._layout.grid import Grid
from attnmask._layout.tiles import HIDDEN, VISIBLE, Tiles
from attnmask._layout.vectors import Vectors

_CPU_STEP = 1 << 17  # scores per step: they stay in cache
_DEVICE_STEP = 1 << 24  # the least that fills an accelerator


class Axis(NamedTuple):
    """Tokens cut into tiles. The last tile starts early, so that no input has to be padded."""

    length: int
    size: int

    @property
    def tiles(self) -> int:
        return -(-self.length // self.size)

    def take(self, x: Array, rows: Array, tiles: Array, axis: int = 2) -> Array:
        """One tile from each of the given batch rows of `x`, or from its only row."""
        if x.dtype == jnp.bfloat16:  # a CPU slices that only after widening all of it
            x, tiles = lax.optimization_barrier((x, tiles))  # or the view is copied before the loop
            return self.take(x.view(jnp.uint16), rows, tiles, axis).view(x.dtype)

        def one(row: Array, first: Array) -> Array:
            starts, sizes = [row, *[0] * (x.ndim - 1)], [1, *x.shape[1:]]
            starts[axis], sizes[axis] = first, self.size
            starts = [jnp.asarray(start, row.dtype) for start in starts]
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)[0]

        starts = jnp.minimum(tiles * self.size, self.length - self.size)
        return jax.vmap(one)(jnp.minimum(rows, len(x) - 1), starts)

    def own(self, tiles: Array) -> Array:
        """Which tokens of each tile do not belong to the tile before it."""
        return jnp.arange(self.size)[None, :] >= (tiles[:, None] + 1) * self.size - self.length

    def join(self, x: Array) -> Array:
        """`(batch * tiles, heads, size, ...)` as `(batch, heads, tokens, ...)`."""
        x = jnp.swapaxes(x.reshape(-1, self.tiles, *x.shape[1:]), 1, 2)
        x = x.reshape(*x.shape[:2], self.tiles * self.size, *x.shape[4:])
        last, extra = (self.tiles - 1) * self.size, self.tiles * self.size - self.length
        return jnp.concat([x[:, :, :last], x[:, :, last + extra :]], axis=2) if extra else x


def _axis(length: int, most: int) -> Axis:
    """Tiles of about equal size, so that a token or two more do not add a whole tile of work."""
    even = -(-length // -(-length // most))
    return Axis(length, min(length, -(-even // 16) * 16))


class Shape(NamedTuple):
    """The static half of a loop."""

    q: Axis
    kv: Axis
    step: int  # tiles
    reach: int  # at most how many keys lie in the live tiles of a band
    machine: Machine
    instructions: tuple[Any, ...]
    axes: tuple[str, ...]  # of each side
    slots: rolled.Slots = ()  # only for a long formula


class Data(NamedTuple):
    """The traced half. Arrays have a batch axis first, of size 1 where all rows are alike."""

    sides: dict[Any, Array]  # by index; for a long formula, a table for each axis
    dense: dict[int, Array]
    states: Array  # (batch, bands, columns)


def _shape_for(grid: Grid, batch: int, heads: int, machine: Machine) -> Shape:
    """Large tiles suit matrix products, but waste more of a narrow pattern."""
    band = grid.formula.band
    width = grid.kv_len if band is None else min(band[1] - band[0], grid.kv_len)
    wide = band is not None and width >= 2000
    q = _axis(grid.q_len, 256 if wide else 128)
    kv = _axis(grid.kv_len, 512 if q.size <= 16 else 256 if wide else 128)
    rows, loops = (1, batch) if machine.spread else (batch, 1)
    per_tile = loops * heads * max(q.size, 64) * kv.size  # few queries still move all the keys
    step = max(1, _CPU_STEP // per_tile)
    if not machine.cpu:  # with a tile for every band, a sparse mask takes a fixed number of steps
        step = max(rows * q.tiles, _DEVICE_STEP // per_tile)
    step = min(step, rows * q.tiles * kv.tiles)
    axes = tuple([axis for axis, _ in grid.code.sides])
    return Shape(q, kv, step, width + q.size + 2 * kv.size, machine, grid.instructions, axes)


def prepare(grid: Grid, batch: int, heads: int, machine: Machine) -> tuple[Shape, Data]:
    """All that a loop reads of a mask, computed once for the forward and the backward pass."""
    shape, vectors = _shape_for(grid, batch, heads, machine), Vectors(grid, TRACED)
    terms = [term for term in shape.instructions if not isinstance(term, str)]
    dense = {term[1]: vectors.leaf(term[1]) for term in terms if term[0] == "dense"}
    dense = {leaf: jnp.asarray(x if x.ndim == 3 else x[None]) for leaf, x in dense.items()}
    if rolled.is_long(grid):
        slots, tables = rolled.tabulate(grid)
        states = rolled.states(grid, slots, tables, shape.q.size, shape.kv.size)
        return shape._replace(slots=slots), Data(tables, dense, states)
    sides = {side: vectors.side(side) for term in terms for side in term[2:]}
    return shape, Data(sides, dense, Tiles(vectors, shape.q.size, shape.kv.size).all())


class Step(NamedTuple):
    """Some tiles. Those past the end of the work are there too, with every cell hidden."""

    rows: Array
    bands: Array
    columns: Array
    visible: Array  # (tiles, height, width)


def _own(shape: Shape, bands: Array, columns: Array) -> Array:
    return shape.q.own(bands)[:, :, None] & shape.kv.own(columns)[:, None, :]


def _test(
    shape: Shape, data: Data, functions: Any, rows: Array, cut: Callable[..., Array], like: Array
) -> Array:
    """Those of the cells `like` that are visible. `cut(axis, vector)` puts a side beside them."""

    def look_up(leaf: int, q: Array, k: Array) -> Array:
        return data.dense[leaf].at[rows[:, None, None], q, k].get(mode="clip")

    code = [
        ("fn", functions[i], *x[2:]) if i in functions else x
        for i, x in enumerate(shape.instructions)
    ]
    if not shape.slots:
        return like & evaluate(tuple(code), lambda i: cut(shape.axes[i], data.sides[i]), look_up)

    def term(kind: str, what: Any, *pair: rolled.Operand) -> Array:
        return VISIBLE * evaluate(((kind, what, 0, 1),), lambda i: cut(*pair[i]), look_up)

    states = rolled.run(code, shape.slots, data.sides, term, like.shape, (data, functions, like))
    return like & (states == VISIBLE)


def _cells(shape: Shape, data: Data, functions: Any, *at: Array) -> Array:
    """The visible cells of the tiles at `(rows, bands, columns)`."""
    rows, bands, columns = at

    def cut(axis: str, vector: Array) -> Array:
        if axis == "q":
            return shape.q.take(vector, rows, bands, 1)[:, :, None]
        if axis == "k":
            return shape.kv.take(vector, rows, columns, 1)[:, None, :]
        return vector.at[rows, None].get(mode="clip")

    return _test(shape, data, functions, rows, cut, _own(shape, bands, columns))


def all_cells(shape: Shape, data: Data, functions: Any) -> Array:
    """The visible cells of the whole mask, `(batch or 1, queries, keys)`."""

    def cut(axis: str, vector: Array) -> Array:
        return vector[:, :, None] if axis == "q" else vector[:, None, :]

    every = jnp.ones((len(data.states), shape.q.length, shape.kv.length), bool)
    return _test(shape, data, functions, jnp.arange(len(every)), cut, every)


def walk(
    shape: Shape, data: Data, functions: Any, inputs: Any, visit: Callable[..., Any], state: Any
) -> Any:
    """Fold `state = visit(state, step)` over all live tiles. `inputs` are what `visit` reads."""
    batch, (own_rows, bands, _) = inputs[0].shape[0], data.states.shape
    states = data.states.reshape(own_rows * bands, -1)
    counts = jnp.tile(jnp.sum(states != HIDDEN, axis=1, dtype=jnp.int32), batch // own_rows)
    ends = jnp.cumsum(counts)

    def body(index: Array, state: Any) -> Any:
        tile = index * shape.step + jnp.arange(shape.step, dtype=jnp.int32)
        band = jnp.sum(ends[None, :-1] <= tile[:, None], axis=1, dtype=jnp.int32)
        rank = tile - ends[band] + counts[band]
        before = jnp.cumsum(states[band % len(states), :-1] != HIDDEN, axis=1, dtype=jnp.int32)
        column = jnp.sum(before <= rank[:, None], axis=1, dtype=jnp.int32)
        at, due = (band // bands, band % bands, column), (tile < ends[-1])[:, None, None]

        def whole() -> Array:
            return varying_like(_own(shape, *at[1:]) & due, data, functions)

        def tested() -> Array:
            return varying_like(_cells(shape, data, functions, *at) & due, data, functions)

        if not shape.machine.cpu:
            return visit(state, Step(*at, tested()))
        # The branch also keeps XLA from working the formula out again for each head.
        plain = jnp.all(states[band % len(states), column] == VISIBLE)
        return visit(state, Step(*at, lax.cond(plain, whole, tested)))

    steps = greatest(-(-ends[-1] // shape.step))
    return lax.fori_loop(jnp.int32(0), steps, body, varying_like(state, data, functions, inputs))
