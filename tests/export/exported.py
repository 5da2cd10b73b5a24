"""What the exporters' tests share: masks to try, and what a row that sees no key must get."""

import random

import numpy as np

import attnmask as am
import oracle

V3, V4 = [1, 2, 4], [1, 2, 4, 8]

# With zero queries and keys, an output is the mean of the values that it may see.
MEANS = {
    "polarity": (am.causal(), V3, [1, 1.5, 7 / 3]),
    "window": (am.sliding_window(2), V4, [1, 1.5, 3, 6]),
    "documents": (am.causal() & am.same_document([0, 0, 1, 1]), V4, [1, 1.5, 4, 6]),
    "positions": (am.causal() & am.same_document(position_ids=[0, 1, 0, 1]), V4, [1, 1.5, 4, 6]),
    "cache": (am.causal().at(offset="end"), V4, [7 / 3, 3.75]),
    "sinks": (am.sliding_window(1, sinks=2), V4, [1, 1.5, 7 / 3, 11 / 3]),
}


def square(n, batch, array=lambda values: values, formulas=20):
    """Every pattern alone, then under a causal mask, then random formulas; each with its cells."""
    keys = [range(n)] * (batch or 1)
    for seed, name in enumerate([*oracle.NAMES, *oracle.NAMES, *[None] * formulas]):
        patterns = oracle.Patterns(random.Random(seed), n, batch, array)
        spec = getattr(patterns, name)() if name else oracle.formula(patterns)
        if name and seed >= len(oracle.NAMES):
            spec &= patterns.causal()
        yield spec.mask, spec.cells(keys, keys)


def placed(count, n, array=lambda values: values):
    """Random placed formulas: the mask, its cells, and those where a query meets its own key."""
    for seed in range(count):
        draws = []
        for own in (False, True):
            patterns = oracle.Patterns(random.Random(seed), n, [None, 1, 2][seed % 3], array)
            simple = ["causal", "band", "key_padding", "key_lengths"] if seed % 2 else None
            spec = oracle.formula(patterns, 1 if simple else 2, simple)
            draws.append(
                oracle.placed(
                    oracle.Spec(spec.mask, lambda b, q, k: q == k) if own else spec, patterns
                )
            )
        yield *draws[0], draws[1][1]


def with_own_keys(cells, own=None):
    """The cells that a target which mishandles empty rows must get; None if that cannot be."""
    own = np.eye(*cells.shape[-2:], dtype=bool) if own is None else own
    result = np.where(cells.any(-1, keepdims=True), cells, own)
    return result if result.any(-1).all() else None


def varlen_cells(found, q_tokens, kv_tokens):
    """The flat cells that FlashAttention's documentation gives for these keyword arguments."""
    cells = np.zeros((q_tokens, kv_tokens), dtype=bool)
    cu_q, cu_k = (np.asarray(found[f"cu_seqlens_{axis}"]).tolist() for axis in "qk")
    assert (cu_q[0], cu_k[0], cu_q[-1], cu_k[-1]) == (0, 0, q_tokens, kv_tokens)
    back, ahead = found["window_size"]
    ahead = 0 if found["causal"] else ahead
    for q0, q1, k0, k1 in zip(cu_q[:-1], cu_q[1:], cu_k[:-1], cu_k[1:], strict=True):
        assert 0 <= q1 - q0 <= found["max_seqlen_q"] and 0 <= k1 - k0 <= found["max_seqlen_k"]
        for q in range(q0, q1):
            for k in range(k0, k1):
                distance = (k - k1) - (q - q1)
                cells[q, k] = (back < 0 or distance >= -back) and (ahead < 0 or distance <= ahead)
    return cells
