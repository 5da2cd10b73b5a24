"""Building, applying and softmax: the headline cases, in float32."""

import math
from functools import partial

import attnmask as am
from benchmarks import hand
from benchmarks.harness import Case

LARGE = [(1024, 1024), (1531, 1531), (4096, 4096), (12, 1024, 1024), (4, 8, 777, 777)]
SMALL = [(1, 1), (4, 4), (17, 17), (64, 64), (2, 12, 16, 16), (2, 12, 64, 64)]
DECODE = [(8, 1, 64), (4, 32, 1, 4096)]


def label(shape):
    return "x".join(map(str, shape))


def build(backend, size):
    xp, device = backend.module, backend.device
    options = {} if backend.name == "numpy" else {"xp": xp, "device": device}
    ones = partial(xp.ones, (size, size), dtype=bool, **({"device": device} if device else {}))
    peers = {"tril(ones)": lambda: xp.tril(ones()), "fastest": hand.builder(backend, size, size)}
    targets = {"fastest": 0.9, **({"tril(ones)": 10} if size == 1024 else {})}
    return Case(lambda: am.build_causal_mask(size, **options), peers, targets)


def apply(backend, shape):
    xp, x = backend.module, hand.normal(backend, shape)
    visible = hand.builder(backend, *shape[-2:])()
    peers = {"where": lambda: xp.where(visible, x, -math.inf)}
    return Case(lambda: am.apply_causal_mask(x), peers, 2, hand.copier(backend, x), 1.5)


def in_place(backend, shape):
    x, y = hand.normal(backend, shape), hand.normal(backend, shape)
    hidden = ~hand.builder(backend, *shape[-2:])()
    peers = {"masked fill": lambda: hand.in_place(backend, y, hidden)}
    return Case(lambda: am.apply_causal_mask(x, out=x), peers, 3)


def small(backend, shape):
    xp, x = backend.module, hand.normal(backend, shape)
    offset = None if shape[-2] == shape[-1] else shape[-1] * 3 // 4
    make = hand.builder(backend, *shape[-2:], offset or 0)
    peers = {"build and where": lambda: xp.where(make(), x, -math.inf)}
    return Case(lambda: am.apply_causal_mask(x, offset=offset), peers, 1)


def softmax(backend, shape):
    xp, x, mask = backend.module, hand.normal(backend, shape), am.causal()
    visible = hand.builder(backend, *shape[-2:])()
    peers, target = {"eager": lambda: hand.softmax(backend, x, visible)}, 2
    if backend.name == "numpy":
        from scipy.special import softmax

        peers["SciPy"] = lambda: softmax(xp.where(visible, x, -math.inf), axis=-1)
        target = {"SciPy": 3, "eager": 2}
    if backend.library == "torch":
        compiled = xp.compile(lambda x, m: xp.where(m, x, -math.inf).softmax(-1), dynamic=False)
        peers["compiled"], target = lambda: compiled(x, visible), 4
    return Case(lambda: am.masked_softmax(x, mask), peers, target, hand.copier(backend, x))


def cases(backend):
    if backend.library == "jax":
        return
    for size in (8, 1024, 3001):
        yield f"build {size}", partial(build, backend, size)
    for name, make, shapes in [
        ("apply", apply, LARGE),
        ("apply in place", in_place, LARGE),
        ("apply small", small, SMALL + DECODE),
        ("softmax", softmax, LARGE[3:]),
    ]:
        for shape in shapes:
            yield f"{name} {label(shape)}", partial(make, backend, shape)
