"""An independent statement of what masks mean: a plain loop over cells, and float64 references.

`draw(seed, ...)` gives a random formula both as a `Mask` and as the cells that the loop finds.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import attnmask as am


@dataclass
class Spec:
    """A mask beside its meaning: `sees(b, q, k)`, and `keeps(b, k)` for keys hidden for good."""

    mask: am.Mask
    sees: Callable
    keeps: Callable = lambda b, k: True

    def _join(self, other, mask, sees):
        return Spec(mask, sees, lambda b, k: self.keeps(b, k) and other.keeps(b, k))

    def __and__(self, other):
        return self._join(
            other, self.mask & other.mask, lambda *c: self.sees(*c) and other.sees(*c)
        )

    def __or__(self, other):
        return self._join(other, self.mask | other.mask, lambda *c: self.sees(*c) or other.sees(*c))

    def __invert__(self):
        return Spec(~self.mask, lambda *c: not self.sees(*c), self.keeps)

    def cells(self, q_positions, kv_positions):
        """`(batch, 1, q, kv)` bools, from one list of positions per batch row."""
        rows = [
            [[k >= 0 and self.keeps(b, k) and self.sees(b, q, k) for k in ks] for q in qs]
            for b, (qs, ks) in enumerate(zip(q_positions, kv_positions, strict=True))
        ]
        return np.array(rows, dtype=bool)[:, None]


class Patterns:
    """Each method draws one pattern over `n` tokens. `array` turns a list into the mask's data."""

    def __init__(self, rng, n, batch, array=lambda values: values):
        self.rng, self.n, self.batch, self.array = rng, n, batch, array

    def size(self):
        return self.rng.randint(1, max(1, self.n // self.rng.choice([1, 3, 8])))

    def rows(self, draw):
        """Data to give the library, and the same for each batch row."""
        if self.batch and self.rng.random() < 0.7:
            rows = [draw() for _ in range(self.batch)]
            return self.array(rows), rows
        row = draw()
        return self.array(row), [row] * (self.batch or 1)

    def flags(self, share):
        if self.rng.random() < 0.5:
            return [int(self.rng.random() < share) for _ in range(self.n)]
        count = self.rng.randint(0, self.n)
        return ([1] * count + [0] * (self.n - count))[:: self.rng.choice([1, -1])]

    def cuts(self, count=3):
        return [0, *sorted(self.rng.randint(0, self.n) for _ in range(count))]

    def causal(self):
        return Spec(am.causal(), lambda b, q, k: k <= q)

    def bidirectional(self):
        return Spec(am.bidirectional(), lambda b, q, k: True)

    def sliding_window(self):
        size, sinks = self.size(), self.rng.choice([0, 0, 2])
        mask = am.sliding_window(size, sinks=sinks)
        return Spec(mask, lambda b, q, k: k <= q and (q - k < size or k < sinks))

    def band(self):
        back, ahead = (self.rng.choice([None, 0, self.size()]) for _ in range(2))
        low, high = (math.inf if x is None else x for x in (back, ahead))
        return Spec(am.band(back, ahead), lambda b, q, k: q - low <= k <= q + high)

    def first_keys(self):
        data, n = self.rows(lambda: self.rng.randint(0, self.n))
        return Spec(am.first_keys(data), lambda b, q, k: k < n[b])

    def prefix_lm(self):
        data, flags = self.rows(lambda: self.flags(0.2))
        return Spec(am.prefix_lm(flags=data), lambda b, q, k: k <= q or flags[b][k] == 1)

    def same_chunk(self):
        size = self.size()
        return Spec(am.same_chunk(size), lambda b, q, k: q // size == k // size)

    def block_causal(self):
        size = self.size()
        return Spec(am.block_causal(size), lambda b, q, k: k // size <= q // size)

    def dilated(self):
        step = self.size()
        return Spec(am.dilated(step), lambda b, q, k: (q - k) % step == 0)

    def global_tokens(self):
        data, flags = self.rows(lambda: self.flags(0.05))
        return Spec(am.global_tokens(data), lambda b, q, k: 1 in (flags[b][q], flags[b][k]))

    def document_ids(self):
        def draw():
            cuts, names = self.cuts(5), [self.rng.randint(-1, 4) for _ in range(6)]
            return [names[sum(cut <= i for cut in cuts) - 1] for i in range(self.n)]

        data, ids = self.rows(draw)
        return Spec(am.same_document(data), lambda b, q, k: ids[b][q] == ids[b][k] >= 0)

    def document_bounds(self):
        if self.rng.random() < 0.5:
            data, cuts = self.rows(self.cuts)
            mask = am.same_document(cu_seqlens=data)
        else:
            data, lengths = self.rows(lambda: np.diff(self.cuts()).tolist())
            mask, cuts = (
                am.same_document(lengths=data),
                [np.cumsum([0, *x]).tolist() for x in lengths],
            )

        def sees(b, q, k):
            return max(q, k) < cuts[b][-1] and not any(min(q, k) < c <= max(q, k) for c in cuts[b])

        return Spec(mask, sees)

    def document_positions(self):
        def draw():
            cuts = self.cuts()
            return [i - max(cut for cut in cuts if cut <= i) for i in range(self.n)]

        data, at = self.rows(draw)
        mask = am.same_document(position_ids=data)
        return Spec(mask, lambda b, q, k: q - at[b][q] == k - at[b][k])

    def key_padding(self):
        data, valid = self.rows(lambda: self.flags(0.8))
        return Spec(am.key_padding(data), lambda b, q, k: True, lambda b, k: valid[b][k] == 1)

    def key_lengths(self):
        data, lengths = self.rows(lambda: self.rng.randint(0, self.n))
        return Spec(am.key_padding(lengths=data), lambda b, q, k: True, lambda b, k: k < lengths[b])

    def neighborhood(self):
        rows = self.rng.choice([d for d in range(1, self.n + 1) if self.n % d == 0])
        grid = (rows, self.n // rows)
        kernel = tuple(self.rng.randint(1, min(size, 9)) for size in grid)

        def sees(b, q, k):
            for i, j, size, width in zip(
                divmod(q, grid[1]), divmod(k, grid[1]), grid, kernel, strict=True
            ):
                start = min(max(i - width // 2, 0), size - width)
                if not start <= j < start + width:
                    return False
            return True

        return Spec(am.neighborhood(grid, kernel), sees)

    def block_diffusion(self):
        if self.n % 2:
            return self.block_causal()
        length, block = self.n // 2, self.size()

        def sees(b, q, k):
            (q_clean, i), (k_clean, j) = divmod(q, length), divmod(k, length)
            if q_clean:
                return bool(k_clean) and j // block <= i // block
            return j // block < i // block if k_clean else j // block == i // block

        return Spec(am.block_diffusion(length, block), sees)

    def from_dense(self):
        def draw():
            side, count = self.size(), self.n
            coarse = np.random.default_rng(self.rng.getrandbits(32)).random((count, count)) < 0.5
            return coarse[np.arange(count) // side][:, np.arange(count) // side].tolist()

        data, table = self.rows(draw)
        mask = am.from_dense(data, convention="hidden", heads=1)
        return Spec(mask, lambda b, q, k: not table[b][q][k])

    def from_function(self):
        return Spec(am.from_function(_thirds), lambda b, q, k: (q + 2 * k) % 3 != 0)

    def tree(self):
        start = self.rng.randint(0, self.n - 1)
        count = self.n - start

        def draw():
            order, parents = self.rng.sample(range(count), count), [0] * count
            for i, node in enumerate(order):
                parents[node] = self.rng.choice([-1, *order[max(0, i - 4) : i]])
            return parents

        data, parents = self.rows(draw)

        def sees(b, q, k):
            if q < start or k < start:
                return k <= q
            node = q - start
            while node not in (-1, k - start):
                node = parents[b][node]
            return node != -1

        return Spec(am.tree(data, start), sees)


def _thirds(q, k):
    return (q + 2 * k) % 3 != 0


NAMES = [n for n in vars(Patterns) if n[0] != "_" and n not in ("size", "rows", "flags", "cuts")]
_WITH_TREES = ["tree", "tree", "causal", "key_padding", "document_ids", "first_keys"]


def formula(patterns, depth=2, names=None):
    """A random expression over the patterns."""
    rng = patterns.rng
    names = names or (_WITH_TREES if rng.random() < 0.1 else [n for n in NAMES if n != "tree"])
    if depth == 0 or rng.random() < 0.25:
        return getattr(patterns, rng.choice(names))()
    a, b = formula(patterns, depth - 1, names), formula(patterns, depth - 1, names)
    return rng.choice([a & b, a & b, a | b, a & ~b, ~(a | b)])


def placed(spec, patterns):
    """The mask at a random placement, and its `(batch or 1, 1, q, kv)` cells."""
    rng, n, rows = patterns.rng, patterns.n, patterns.batch or 1
    q_len, keys = rng.choice([1, rng.randint(1, n), n]), [list(range(n))] * rows
    kind = rng.choice(["none", "end", "offset", "positions"])
    if kind == "none":
        return spec.mask, spec.cells(keys, keys)
    if kind == "end":
        return spec.mask.at(offset="end"), spec.cells([range(n - q_len, n)] * rows, keys)
    if kind == "offset":
        data, first = patterns.rows(lambda: rng.randint(0, n - q_len))
        return spec.mask.at(offset=data), spec.cells([range(i, i + q_len) for i in first], keys)
    kv_len, order = rng.randint(1, n), rng.choice([sorted, list])
    q_data, queries = patterns.rows(lambda: order(rng.sample(range(n), q_len)))
    kv_data, keys = patterns.rows(lambda: order(rng.sample(range(-2, n), kv_len)))
    return spec.mask.at(q_positions=q_data, kv_positions=kv_data), spec.cells(queries, keys)


def draw(seed, sizes=(1, 2, 7, 24, 70, 150), array=lambda values: values):
    """A random placed formula and its cells."""
    rng = random.Random(seed)
    patterns = Patterns(rng, rng.choice(sizes), rng.choice([None, 1, 2]), array)
    return placed(formula(patterns), patterns)


def softmax(scores, visible):
    """float64 weights and log-sum-exp; zeros and -inf on empty rows."""
    scores = np.where(visible, np.asarray(scores, np.float64), -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    return np.exp(scores - np.where(np.isneginf(lse), 0, lse)[..., None]), lse


def attention(q, k, v, visible, scale=None):
    """float64 output and log-sum-exp of `(batch, heads, tokens, width)` arrays."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights, lse = softmax(q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale), visible)
    return weights @ v, lse


def attention_gradients(q, k, v, visible, d_output, d_lse=0.0):
    """float64 gradients of `sum(output * d_output) + sum(lse * d_lse)`, empty rows left out."""
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    q, keys, values = (
        np.repeat(np.float64(x), n, axis=1) for x, n in ((q, 1), (k, group), (v, group))
    )
    weights, _ = softmax(q @ keys.mT * scale, visible)
    d_weights = d_output @ values.mT
    d_weights += np.asarray(d_lse)[..., None] - (d_weights * weights).sum(-1, keepdims=True)
    d_scores = weights * d_weights * scale
    d_k, d_v = (
        x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
        for x in (d_scores.mT @ q, weights.mT @ d_output)
    )
    return d_scores @ keys, d_k, d_v


def qkv(seed, batch, q_len, kv_len, heads=4, kv_heads=2, width=8, v_width=8):
    """Random float32 inputs."""
    rng = np.random.default_rng(seed)
    shapes = [(heads, q_len, width), (kv_heads, kv_len, width), (kv_heads, kv_len, v_width)]
    return [rng.standard_normal((batch, *shape), dtype=np.float32) for shape in shapes]
