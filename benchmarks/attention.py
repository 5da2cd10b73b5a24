"""Attention with 8 heads of width 64, in float32."""

from dataclasses import replace
from functools import partial

import attnmask as am
from benchmarks import hand
from benchmarks.harness import Case

HEADS, WIDTH = 8, 64


def pattern(backend, name, length):
    """A function that makes the mask, and the same rule for FlexAttention."""
    if name == "causal":
        return am.causal, lambda b, h, q, k: k <= q
    if name == "window":
        return lambda: am.sliding_window(256), lambda b, h, q, k: (k <= q) & (q - k < 256)
    ids = backend.asarray(hand.document_ids(length, 10))
    return (
        lambda: am.causal() & am.same_document(ids),
        lambda b, h, q, k: (k <= q) & (ids[q] == ids[k]),
    )


def inputs(backend, length):
    x = hand.normal(backend, (3, 1, HEADS, length, WIDTH))
    return x[0], x[1], x[2]


def forward(backend, name, length, fresh):
    (q, k, v), (make, rule) = inputs(backend, length), pattern(backend, name, length)
    mask = make()
    visible = mask.dense(length, like=q)
    peers = {"dense": lambda: hand.attention(backend, q, k, v, visible)}
    target = 6 if name == "causal" else 20
    if backend.library == "torch" and name == "causal":
        sdpa = backend.module.nn.functional.scaled_dot_product_attention
        peers, target = {"is_causal": lambda: sdpa(q, k, v, is_causal=True)}, 1
    elif backend.library == "torch":
        peers["flex"], target = flex(backend, q, k, v, rule, fresh), {"dense": 10, "flex": 2}
    flops = 4 * int(visible.sum()) * HEADS * WIDTH
    return Case(
        lambda: am.attention(q, k, v, make() if fresh else mask), peers, target, flops=flops
    )


def flex(backend, q, k, v, rule, fresh):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch, length = backend.module, q.shape[2]
    torch.compiler.reset()
    attend = torch.compile(flex_attention, dynamic=False)
    create = torch.compile(create_block_mask, dynamic=False) if fresh else create_block_mask
    make = partial(create, rule, None, None, length, length, device=q.device)
    blocks = make()
    return lambda: attend(q, k, v, block_mask=make() if fresh else blocks)


def backward(backend, name, length):
    qkv, mask = inputs(backend, length), pattern(backend, name, length)[0]()
    visible = mask.dense(length, like=qkv[0])
    ours = hand.with_gradients(backend, lambda *x: am.attention(*x, mask), *qkv)
    dense = hand.with_gradients(backend, lambda *x: hand.attention(backend, *x, visible), *qkv)
    return Case(ours, {"dense": dense}, 5, tolerance=1e-3)


def rested(backend, name):
    """OpenBLAS's threads spin for a while after the peer's products, on cores that ours need."""
    return replace(forward(backend, name, 4096, False), pause=0.15)


def cases(backend):
    if backend.library == "jax":
        return
    yield "attention causal 4096", partial(forward, backend, "causal", 4096, False)
    for name in ("window", "documents"):
        yield f"attention {name} 4096", partial(forward, backend, name, 4096, False)
        yield f"attention {name} 4096, new mask", partial(forward, backend, name, 4096, True)
        yield f"attention {name} 5003", partial(forward, backend, name, 5003, False)
        if backend.library == "torch":
            yield f"attention {name} 4096, backward", partial(backward, backend, name, 4096)
    if backend.name == "numpy":
        for name in ("causal", "window", "documents"):
            yield f"attention {name} 4096, BLAS at rest", partial(rested, backend, name)
