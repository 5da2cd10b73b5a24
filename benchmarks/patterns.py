"""Each pattern and placement, from its arguments to its cells, beside the same in comparisons."""

from functools import partial

import numpy as np

import attnmask as am
from benchmarks import hand
from benchmarks.harness import Case

BATCH = 3


def forms(backend, size):
    """For each pattern, a function that makes its Mask, and one of positions `q` and `k`."""
    xp, rng, causal = backend.module, np.random.default_rng(0), am.causal()
    documents = np.array([hand.document_ids(size, 7, seed) for seed in range(BATCH)])
    spans = np.bincount(documents[0])
    bounds = backend.asarray(np.append(0, spans.cumsum()))
    restarts = backend.asarray([np.arange(size) - row.searchsorted(row) for row in documents])
    counts = backend.asarray(rng.integers(size // 2, size, BATCH))
    flags = backend.asarray(rng.random((BATCH, size)) < 0.02)
    slots, n, half = backend.asarray(rng.permutation(size)), size // 9, size // 2

    def same(ids):
        return ids[..., :, None] == ids[..., None, :]

    def diffusion(q, k):
        a, b = q % half // 4, k % half // 4
        noised = (q < half) & (((k < half) & (a == b)) | ((k >= half) & (b < a)))
        return noised | ((q >= half) & (k >= half) & (b <= a))

    rows = counts[:, None, None]
    return {
        "band": (lambda: am.band(n, 3), lambda q, k: (k >= q - n) & (k <= q + 3)),
        "sinks": (
            lambda: am.sliding_window(n, sinks=4),
            lambda q, k: (k <= q) & ((k > q - n) | (k < 4)),
        ),
        "prefix_lm": (lambda: am.prefix_lm(counts), lambda q, k: (k <= q) | (k < rows)),
        "same_chunk": (lambda: am.same_chunk(n), lambda q, k: q // n == k // n),
        "block_causal": (lambda: am.block_causal(n), lambda q, k: k // n <= q // n),
        "dilated": (lambda: causal & am.dilated(3), lambda q, k: (k <= q) & (q % 3 == k % 3)),
        "block_diffusion": (lambda: am.block_diffusion(half, 4), diffusion),
        "global_tokens": (
            lambda: am.band(n, n) | am.global_tokens(flags),
            lambda q, k: ((k >= q - n) & (k <= q + n)) | flags[:, None] | flags[:, :, None],
        ),
        "padding lengths": (
            lambda: causal & am.key_padding(lengths=counts),
            lambda q, k: (k <= q) & (k < rows),
        ),
        "cu_seqlens": (
            lambda: causal & am.same_document(cu_seqlens=bounds),
            lambda q, k: (k <= q) & same(xp.searchsorted(bounds, k, side="right")),
        ),
        "position_ids": (
            lambda: causal & am.same_document(position_ids=restarts),
            lambda q, k: (k <= q) & same((restarts == 0).cumsum(-1)),
        ),
        "row offsets": (lambda: causal.at(offset=counts), lambda q, k: k <= q + rows),
        "positions": (
            lambda: causal.at(q_positions=slots, kv_positions=slots),
            lambda q, k: slots <= slots[:, None],
        ),
        "from_function": (
            lambda: am.from_function(lambda q, k: q + k < size),
            lambda q, k: q + k < size,
        ),
    }


def dense(backend, name, size):
    (make, rule), like = forms(backend, size)[name], backend.asarray([0])
    options = {"device": backend.device} if backend.device else {}

    def theirs():
        k = backend.module.arange(size, **options)
        visible = rule(k[:, None], k)
        return visible[:, None] if visible.ndim == 3 else visible

    return Case(lambda: make().dense(size, like=like), {"hand": theirs})


def cases(backend):
    for name in forms(backend, 90):
        for size in (90, 402, 1778):
            yield f"pattern {name} {size}", partial(dense, backend, name, size)
