"""Draws the replacement tokens of a probe."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnmask._check.reach import Flags

Values = NDArray[Any]  # (batch, time, ...), on the host

# The largest gain defeats an additive fill of -1e4 and leaves one of -1e9 standing.
GAINS = (2.0**15, 2.0**10, 2.0**5, 1.0)
SPARE = 2**12  # entries of a random pool beyond those that one draw takes


@dataclass(frozen=True, eq=False)
class Style:
    """One way to draw. `draw(values, changed)` overwrites the `changed` tokens."""

    gain: float
    draw: Callable[[Values, Flags], None]


class Source:
    """Styles from the boldest to the safest; those that a model cannot take are retired."""

    def __init__(
        self, x: Values, limit: float, keep: Sequence[int], rng: np.random.Generator
    ) -> None:
        """`limit` is the largest float of the input's dtype, or the vocabulary's size (or 0)."""
        self.x, self.rng = x, rng
        self.fixed = np.isin(x, keep)
        self.kept = self.fixed.reshape(*x.shape[:2], -1).all(-1)  # tokens that never change
        self._keeps = bool(self.fixed.any())
        self.are_ids = x.dtype.kind in "biu"
        self.styles = self._ids(int(limit), keep) if self.are_ids else self._floats(limit)

    def style(self, large: bool) -> Style:
        return self.styles[0] if large else next(style for style in self.styles if style.gain == 1)

    def retire(self, style: Style) -> bool:
        """Stop using `style` and all bolder ones. False if there is no safer one."""
        safer = self.styles[self.styles.index(style) + 1 :]
        self.styles = safer or self.styles
        return bool(safer)

    def redraw(self, base: Values, changed: Flags, style: Style) -> Values:
        """A copy of `base` with new values in the `changed` tokens."""
        values = base.copy()
        style.draw(values, changed)
        return np.where(self.fixed, self.x, values) if self._keeps else values

    def nudge(self, values: Values, changed: Flags) -> Values:
        """A copy with the `changed` floats shrunk by up to a few steps of bfloat16."""
        values = values.copy()
        values[changed] *= self.rng.uniform(0.98, 1, values[changed].shape)
        return values

    def scene(self) -> Values:
        """Another input like the caller's."""
        changed = np.ones(self.x.shape[:2], bool)
        # A model that masks a padding id would have an empty row if that id came first.
        changed[:, 0] = not self.are_ids
        return self.redraw(self.x, changed, self.style(large=False))

    def _ids(self, vocab_size: int, keep: Sequence[int]) -> list[Style]:
        """Ids beyond the largest one in the input are drawn only where they are known to exist."""
        own = np.unique(self.x).astype(np.int64)
        top = 1 if self.x.dtype.kind == "b" else np.iinfo(self.x.dtype).max
        stops = (min(vocab_size, int(top) + 1), max(int(own[-1]) + 1, 2))
        pools = [self.rng.choice(stop, min(stop, 2**16), replace=False) for stop in stops]
        pools = [np.setdiff1d(pool, keep) for pool in (*pools, own)]
        if not any(map(len, pools)):
            raise ValueError(
                "keep holds every id that could be drawn, so no token can change; keep fewer, or "
                "pass vocab_size="
            )
        return [self._picker(pool) for pool in pools if len(pool)]

    def _floats(self, largest: float) -> list[Style]:
        finite = self.x[np.isfinite(self.x)]
        if not finite.size:
            raise ValueError("x holds no finite value; pass an input like those the model is for")
        centre = float(finite.mean(dtype=np.float64))
        spread = float(finite.std(dtype=np.float64)) or abs(centre) or 1.0
        noise = self.rng.standard_normal(self.x.size + SPARE, self.x.dtype)
        room = largest - abs(centre)

        def scaled(gain: float) -> Style:
            size = max(spread, 1) * gain if gain > 1 else spread
            pool = functools.cache(lambda: (noise * size).clip(-room, room) + centre)

            def draw(values: Values, changed: Flags) -> None:
                # One probe alone parts a token from the one before it. Crossing the centre makes
                # sure that a ReLU passes the change on.
                begins = changed.copy()
                begins[:, 1:] &= ~changed[:, :-1]
                first = begins.nonzero()
                side = centre - values[first]
                values[changed] = self._cut(pool(), changed)
                if gain > 1:
                    values[first] = np.copysign(values[first] - centre, side) + centre

            return Style(gain, draw)

        styles = [scaled(gain) for gain in GAINS if max(spread, 1) * gain < largest or gain == 1]
        return [*styles, self._picker(np.unique(finite[:: max(1, finite.size // 2**14)]))]

    def _picker(self, known: Values) -> Style:
        """Steps away from the old value's place among the sorted `known`, so that none stays."""
        steps = functools.cache(
            lambda: self.rng.integers(1, max(len(known), 2), self.x.size + SPARE)
        )

        def draw(values: Values, changed: Flags) -> None:
            places = known.searchsorted(values[changed]) + self._cut(steps(), changed)
            values[changed] = known.take(places, mode="wrap")

        return Style(1, draw)

    def _cut(self, pool: Values, changed: Flags) -> Values:
        """Tokens from a random place in `pool`: many times cheaper than drawing for each probe."""
        count = np.count_nonzero(changed)
        size = count * (self.x.size // changed.size)
        start = int(self.rng.random() * (len(pool) - size))
        return pool[start : start + size].reshape(count, *self.x.shape[2:])
