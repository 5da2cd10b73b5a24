"""Labels, tiles, imported arrays, trees and neighborhoods. Our time includes making the Mask."""

import math
from functools import partial

import numpy as np

import attnmask as am
from benchmarks import hand
from benchmarks.harness import Case


def packed(rows, size):
    return np.stack([hand.document_ids(size, 10, seed) for seed in range(rows)])


def labels(backend, kind, rows, size):
    xp, ids = backend.module, backend.asarray(packed(rows, size))
    tokens, valid = ids + 5, ids > 0

    def ours():
        mask = am.same_document(ids) if kind == "documents" else am.key_padding(valid)
        return am.next_token_labels(tokens, am.causal() & mask)

    def peer():
        kept = ids[:, 1:] == ids[:, :-1] if kind == "documents" else valid[:, 1:] & valid[:, :-1]
        result = xp.full_like(tokens, -100)
        result[:, :-1] = xp.where(kept, tokens[:, 1:], -100)
        return result

    return Case(ours, {"where": peer})


def tiles(backend, kind, size):
    """The peer reads each tile's first and last token, which is right for sorted ids."""
    xp, ids = backend.module, backend.asarray(hand.document_ids(size, 10))

    def peer():
        first = xp.arange(0, size, 128)
        last = (first + 127).clip(max=size - 1)
        some, every = first <= last[:, None], last <= first[:, None]
        if kind == "documents":
            some &= ids[last] >= ids[first][:, None]
            every &= ids[first] == ids[last][:, None]
        else:
            some &= last > first[:, None] - 1000
            every &= first > last[:, None] - 1000
        return some.view(xp.int8) + every.view(xp.int8)

    def ours():
        if kind == "documents":
            return (am.causal() & am.same_document(ids)).tiles(size)
        return am.sliding_window(1000).tiles(size)

    return Case(ours, {"ends of tiles": peer})


def from_dense(backend, convention, rows, size):
    """Masks one head's scores with another library's array."""
    ids, scores = packed(rows, size), hand.normal(backend, (rows, 1, size, size))
    cells = np.tril(ids[:, None, :, None] == ids[:, None, None, :])
    array = backend.asarray(np.where(cells, 0, -math.inf) if convention == "additive" else cells)

    def peer():
        visible = array == 0 if convention == "additive" else array
        return backend.module.where(visible, scores, -math.inf)

    return Case(
        lambda: am.apply_mask(scores, am.from_dense(array, convention=convention)), {"where": peer}
    )


def tree(backend, nodes, start):
    """The rows of a draft tree after `start` cached tokens."""
    rng = np.random.default_rng(0)
    parents = backend.asarray([rng.integers(node // 4 - 1, node // 2) for node in range(nodes)])

    def peer():
        cells = np.zeros((nodes, start + nodes), dtype=bool)
        cells[:, :start] = True
        own = cells[:, start:]
        for node, parent in enumerate(parents.tolist()):
            if parent >= 0:
                own[node] = own[parent]
            own[node, node] = True
        return backend.module.asarray(cells)

    return Case(
        lambda: am.tree(parents, start).at("end").dense(nodes, start + nodes), {"row by row": peer}
    )


def neighborhood(backend, grid, kernel):
    xp, size = backend.module, math.prod(grid)

    def peer():
        cells = xp.ones((1, 1), dtype=bool)
        for length in grid:
            slots = xp.arange(length)
            start = (slots[:, None] - kernel // 2).clip(0, length - kernel)
            cells = xp.kron(cells, (slots >= start) & (slots < start + kernel))
        return cells

    return Case(lambda: am.neighborhood(grid, kernel).dense(size, xp=xp), {"kron": peer})


CASES = [
    *[
        (labels, kind, *shape)
        for kind in ("documents", "padding")
        for shape in [(4, 16), (8, 4099)]
    ],
    (labels, "documents", 2048, 131),
    *[(tiles, kind, size) for kind in ("documents", "window") for size in (4099, 131072)],
    *[
        (from_dense, convention, *shape)
        for convention in ("visible", "additive")
        for shape in [(4, 16), (256, 37), (2, 1531)]
    ],
    *[(tree, *sizes) for sizes in [(7, 100), (63, 1531), (1000, 4096)]],
    *[(neighborhood, *sizes) for sizes in [((14, 14), 7), ((56, 56), 7), ((9, 17, 23), 5)]],
]


def cases(backend):
    if backend.name in ("numpy", "torch"):
        for make, *options in CASES:
            yield " ".join([make.__name__, *map(str, options)]), partial(make, backend, *options)
