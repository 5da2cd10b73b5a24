"""The GPU rows. Each times an opt-in path of `ATTNMASK_GPU` against the default one and the peers.

An opt-in path has earned the default when it beats the peer called "default" throughout.
"""

import os
from functools import partial

import numpy as np

import attnmask as am
from attnmask._backends.switch import VARIABLE
from benchmarks import attention as cpu_suite
from benchmarks import hand
from benchmarks.harness import Case

HEADS, WIDTH = 32, 64


def by_path(path, function):
    def call():
        os.environ[VARIABLE] = path
        try:
            return function()
        finally:
            del os.environ[VARIABLE]

    return call


def half(backend, shape):
    """One random matrix for all heads, repeated on the device."""
    dtype = "bfloat16" if backend.library == "torch" else "float16"
    ones = backend.asarray(np.ones((*shape[:-2], 1, 1)), dtype)
    return hand.normal(backend, shape[-2:], dtype) * ones


def scores(backend, operation, name, length):
    x, mask = (
        half(backend, (1, HEADS, length, length)),
        cpu_suite.pattern(backend, name, length)[0](),
    )
    visible = mask.dense(length, like=x)
    hidden = ~visible
    ours, peer = {
        "apply": (am.apply_mask, lambda x: backend.module.where(visible, x, -np.inf)),
        "in place": (partial(am.apply_mask, out=x), lambda x: hand.in_place(backend, x, hidden)),
        "softmax": (am.masked_softmax, lambda x: hand.softmax(backend, x, visible)),
    }[operation.removesuffix(" backward")]
    functions = {"default": lambda x: ours(x, mask), "eager": peer}
    if backend.library == "torch":
        backend.module.compiler.reset()
        functions["compiled"] = backend.module.compile(peer, dynamic=False)
    bind = partial(hand.with_gradients, backend) if operation.endswith("backward") else partial
    peers = {label: bind(function, x) for label, function in functions.items()}
    kernels, peers["default"] = (by_path(path, peers["default"]) for path in ("kernels", ""))
    target = {label: 2 if label == "eager" else 1 for label in peers}
    return Case(kernels, peers, target, hand.copier(backend, x), tolerance=None)


def attention(backend, name, length, backward=False):
    """A new mask for each call, as in training on packed rows."""
    x, (make, rule) = half(backend, (1, 8, length, WIDTH)), cpu_suite.pattern(backend, name, length)
    bind = partial(hand.with_gradients, backend) if backward else partial
    ours = bind(lambda *qkv: am.attention(*qkv, make()), x, x, x)
    default = by_path("", ours)
    if backend.library != "torch":
        visible = make().dense(length, like=x)
        return Case(
            default, {"dense": lambda: hand.attention(backend, x, x, x, visible)}, 1, tolerance=5e-2
        )
    if name == "causal":
        sdpa = partial(backend.module.nn.functional.scaled_dot_product_attention, is_causal=True)
        return Case(
            default, {"is_causal": bind(sdpa, x, x, x)}, tolerance=None if backward else 5e-2
        )
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    backend.module.compiler.reset()
    attend, create = (
        backend.module.compile(f, dynamic=False) for f in (flex_attention, create_block_mask)
    )
    blocks = partial(create, rule, None, None, length, length, device=x.device)
    peers = {
        "default": default,
        "flex": bind(lambda *qkv: attend(*qkv, block_mask=blocks()), x, x, x),
    }
    tolerance = None if backward else 5e-2
    return Case(by_path("flex", ours), peers, {"default": 1, "flex": 1.5}, tolerance=tolerance)


def cases(backend):
    if backend.name not in ("torch-cuda", "cupy"):
        return
    with_backward = [False, True] if backend.library == "torch" else [False]
    for name in ("causal", "documents"):
        for operation in ["apply", "in place", "softmax", "softmax backward"][
            : 2 + len(with_backward)
        ]:
            yield (
                f"kernels: {operation} {name} 4096",
                partial(scores, backend, operation, name, 4096),
            )
    for name in ("causal", "window", "documents"):
        label = "flex" if backend.library == "torch" and name != "causal" else "default"
        for backward in with_backward:
            title = f"{label}: attention {name} 16384" + ", backward" * backward
            yield title, partial(attention, backend, name, 16384, backward)
