"""Inputs that nothing was tuned to. No case should be over 10% slower than its hand-written form.

A hand-written form builds its own mask, as it must when lengths, offsets or data change each call.
"""

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np

import attnmask as am
from benchmarks import hand
from benchmarks.harness import Case
from benchmarks.scores import label

SCORES = [(1, 1), (3, 7, 7), (2, 12, 97, 97), (2048, 8, 13, 13), (256, 4, 50, 50), (3, 333, 333)]
SCORES += [(2, 3, 1301, 1301), (2, 16, 1, 129), (8, 32, 1, 5003), (2, 16, 9, 3001)]
HEADS = [(1, 2, 5, 5, 16), (2, 4, 77, 77, 32), (512, 4, 19, 19, 32), (2, 6, 515, 515, 64)]
HEADS += [(1, 4, 2049, 2049, 128), (4, 8, 1, 6007, 64), (2, 8, 7, 1025, 80)]
MERGES = [(4, 9, 16), (2, 8, 1999, 64)]
NAMES = ["causal", "window", "padding", "documents"]


def token_data(backend, name, batch, kv_len):
    """The flags or ids that a mask is made from, if it has any."""
    if name == "padding":
        lengths = np.random.default_rng(0).integers(kv_len // 2, kv_len, batch) + 1
        return backend.asarray(np.arange(kv_len) < lengths[:, None])
    if name == "documents":
        return backend.asarray([hand.document_ids(kv_len, 4, seed) for seed in range(batch)])
    return None


def masks(backend, name, data, q_len, kv_len):
    """Two functions that make the same mask: as a value, and by hand."""
    xp, first = backend.module, kv_len - q_len
    options = {"device": backend.device} if backend.library == "torch" else {}
    causal = hand.builder(backend, q_len, kv_len, first)

    def placed(mask):
        return mask.at(offset="end") if first else mask

    def window():
        keys = xp.arange(kv_len, **options)
        return causal() & (keys > keys[first:, None] - size)

    size = kv_len // 5 + 1
    if name == "causal":
        return lambda: placed(am.causal()), causal
    if name == "window":
        return lambda: placed(am.sliding_window(size)), window
    if name == "padding":
        return (
            lambda: placed(am.causal() & am.key_padding(data)),
            lambda: causal() & data[:, None, None],
        )
    return (
        lambda: placed(am.causal() & am.same_document(data)),
        lambda: causal() & (data[:, None, first:, None] == data[:, None, None]),
    )


def makers(backend, name, shape, reuse):
    """With `reuse`, both sides make their mask once, as for the layers of one model."""
    data = token_data(backend, name, shape[0], shape[-1])
    ours, theirs = masks(backend, name, data, *shape[-2:])
    if reuse:
        mask, visible = ours(), theirs()
        return lambda: mask, lambda: visible
    return ours, theirs


def forms(backend, operation, mask, visible):
    """An operation as a function of its arrays: ours, and by hand."""
    xp = backend.module
    return {
        "dense": (lambda x: mask().dense(*x.shape[-2:], like=x), lambda x: visible()),
        "additive": (
            lambda x: mask().additive(*x.shape[-2:], like=x),
            lambda x: hand.additive(backend, x, visible()),
        ),
        "apply": (lambda x: am.apply_mask(x, mask()), lambda x: xp.where(visible(), x, -math.inf)),
        "softmax": (
            lambda x: am.masked_softmax(x, mask()),
            lambda x: hand.softmax(backend, x, visible()),
        ),
        "attention": (
            lambda *x: am.attention(*x, mask()),
            lambda *x: hand.attention(backend, *x, visible()),
        ),
    }[operation]


def inputs_for(backend, shape, variant):
    """Scores, or for a shape in `HEADS` queries, keys and values."""
    dtype = variant if "float" in variant else "float32"
    if shape in HEADS:
        *lead, q_len, kv_len, width = shape
        return [hand.normal(backend, (*lead, n, width), dtype) for n in (q_len, kv_len, kv_len)]
    x = hand.normal(backend, shape, dtype)
    return [x.swapaxes(-1, -2) if variant == "transposed" else x]


def on_scores(backend, operation, name, shape, variant):
    ours, theirs = forms(backend, operation, *makers(backend, name, shape, variant == "reused"))
    case = race(backend, ours, theirs, inputs_for(backend, shape, variant), variant)
    return replace(case, tolerance=None) if operation in ("dense", "additive") else case


def on_heads(backend, name, shape, variant):
    q_len, kv_len = shape[2:4]
    ours, theirs = forms(
        backend, "attention", *makers(backend, name, shape[:4], variant == "reused")
    )
    if backend.library == "torch" and name == "causal" and q_len in (1, kv_len):
        sdpa = backend.module.nn.functional.scaled_dot_product_attention
        theirs = partial(sdpa, is_causal=q_len > 1)
    return race(backend, ours, theirs, inputs_for(backend, shape, variant), variant)


def race(backend, ours, theirs, inputs, variant):
    bind = partial(hand.with_gradients, backend) if variant == "gradients" else partial
    tolerance = 0.05 if "16" in variant else 1e-3
    return Case(bind(ours, *inputs), {"hand": bind(theirs, *inputs)}, tolerance=tolerance)


def merge(backend, shape, bind=partial):
    xp = backend.module
    parts = (*hand.normal(backend, (2, *shape)), *hand.normal(backend, (2, *shape[:-1])))

    def ours(a, b, x, y):
        return am.merge_attention([a, b], [x, y])

    def theirs(a, b, x, y):
        lse = xp.logaddexp(x, y)
        return a * xp.exp(x - lse)[..., None] + b * xp.exp(y - lse)[..., None], lse

    return Case(bind(ours, *parts), {"hand": bind(theirs, *parts)})


def cases(backend):
    if backend.library == "jax":
        return
    variants = ["bfloat16", "gradients"] if backend.library == "torch" else ["float16"]
    for shape, name in itertools.product(SCORES, NAMES):
        batched = name in NAMES[2:]
        if batched and len(shape) < 4:
            continue
        extra = ["reused"] if batched else []
        if name == "causal" and math.prod(shape) > 10**5:
            extra = variants + ["transposed"] * (shape[-1] == shape[-2])
        for operation in ("apply", "softmax", "dense", "additive"):
            for variant in ["new", *(extra if operation in ("apply", "softmax") else [])]:
                case = partial(on_scores, backend, operation, name, shape, variant)
                yield f"sweep {operation} {name} {label(shape)} {variant}", case
    yield (
        "sweep apply causal 16384x16384 new",
        partial(on_scores, backend, "apply", "causal", (16384,) * 2, "new"),
    )
    for shape, name in itertools.product(HEADS, NAMES):
        extra = variants if name in ("causal", "documents") and shape[2] in (515, 1) else []
        for variant in ["new", *extra, *["reused"] * (name in NAMES[2:])]:
            yield (
                f"sweep attention {name} {label(shape)} {variant}",
                partial(on_heads, backend, name, shape, variant),
            )
    for shape in MERGES:
        yield f"sweep merge {label(shape)}", partial(merge, backend, shape)
