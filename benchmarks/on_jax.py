"""JAX, eagerly and under jit, beside what its users write."""

from functools import partial

import numpy as np

import attnmask as am
from benchmarks import hand
from benchmarks.harness import Case


def build(backend, length):
    jnp, like = backend.module, backend.asarray([0])
    peers = {"tril": lambda: jnp.tril(jnp.ones((length, length), bool, device=backend.device))}
    return Case(lambda: am.build_causal_mask(length, like=like), peers, 1)


def apply(backend, shape, dtype, target, offset=None):
    jnp, x = backend.module, hand.normal(backend, shape, dtype)

    def eager():
        return jnp.where(jnp.tril(jnp.ones(shape[-2:], bool), offset or 0), x, -jnp.inf)

    ours = partial(am.apply_causal_mask, x, offset=offset)
    return Case(ours, {"eager where": eager}, target, copy=x.copy)


def under_jit(backend, name, shape, dtype, kind):
    import jax

    x, mask = hand.normal(backend, shape, dtype), pattern(backend, kind, shape[0], shape[-1])()
    visible = mask.dense(shape[-1], like=x)
    peer = {
        "apply_mask": lambda x, visible: jax.numpy.where(visible, x, -np.inf),
        "masked_softmax": lambda x, visible: jax.nn.softmax(x, where=visible),
    }[name]
    peers = {"jitted": partial(jax.jit(peer), x, visible)}
    tolerance = 1e-4 if dtype == "float32" else 2e-2
    return Case(partial(jax.jit(getattr(am, name)), x, mask), peers, tolerance=tolerance)


def pattern(backend, kind, batch, length):
    """A function that makes the mask."""
    if kind in ("causal", "window"):
        return am.causal if kind == "causal" else lambda: am.sliding_window(256)
    if kind == "padding":
        lengths = backend.asarray(np.random.default_rng(0).integers(1, length + 1, batch))
        return lambda: am.causal() & am.key_padding(lengths=lengths)
    ids = backend.asarray([hand.document_ids(length, 10, seed) for seed in range(batch)])
    if kind == "documents":
        return lambda: am.causal() & am.same_document(ids)
    return lambda: am.same_document(ids)


def attention(backend, kind, shape, target, dtype="float32", how="jit", kv_heads=None, step=None):
    """`shape` is (batch, heads, tokens, width). `step` is the position of a single query."""
    import jax

    batch, heads, length, width = shape
    k, v = hand.normal(backend, (2, batch, kv_heads or heads, length, width), dtype)
    q = hand.normal(backend, (batch, heads, length if step is None else 1, width), dtype)[..., ::-1]
    make = pattern(backend, kind, batch, length)
    mask = make() if step is None else make().at(offset=step)
    visible = mask.dense(q.shape[2], length, like=q)

    def dense(q, k, v, visible):
        return jax.nn.dot_product_attention(q, k, v, mask=visible)

    def flag(q, k, v, _):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    def timed(function, swap, *inputs):
        """Each side gets its inputs in its own layout."""
        if how == "backward":
            function = jax.grad(lambda *x, f=function: jax.numpy.sin(f(*x)).sum(), (0, 1, 2))
        qkv = [x.swapaxes(1, 2) if swap else x for x in inputs[:3]]
        return partial(jax.jit(function), *qkv, inputs[3])

    ours = timed(am.attention, False, q, k, v, mask)
    forms = {"dense": dense, **({"is_causal": flag} if (kind, step) == ("causal", None) else {})}
    peers = {name: timed(form, True, q, k, v, visible) for name, form in forms.items()}
    tolerance = 1e-3 if dtype == "float32" else 5e-2
    for mine, theirs in zip(*map(jax.tree.leaves, (ours(), peers["dense"]())), strict=True):
        theirs = np.float32(theirs).swapaxes(1, 2)
        np.testing.assert_allclose(np.float32(mine), theirs, tolerance, tolerance)
    if how == "new mask":
        ours = lambda: am.attention(q, k, v, make())  # noqa: E731
    cells = float(np.mean(visible)) * batch * heads * q.shape[2] * length
    flops = None if how == "backward" or step else 4 * cells * width
    # XLA unmaps the peer's scores after it reports the result, which would hold up our next call.
    pause = 0.2 if batch * heads * q.shape[2] * length >= 1 << 25 else 0.0
    return Case(ours, peers, target, flops=flops, tolerance=None, pause=pause)


def _score_cases(backend):
    for length in (16, 1024, 4099):
        yield f"build {length}", partial(build, backend, length)
    for shape in ((1024, 1024), (4096, 4096), (12, 1024, 1024), (5, 777, 777)):
        yield f"apply {shape}", partial(apply, backend, shape, "float32", 2)
    yield (
        "apply (12, 1024, 1024) bfloat16",
        partial(apply, backend, (12, 1024, 1024), "bfloat16", 2),
    )
    for shape in ((4, 4), (64, 64), (8, 12, 16, 16)):
        yield f"apply tiny {shape}", partial(apply, backend, shape, "float32", 1)
    yield "apply decode step", partial(apply, backend, (8, 12, 1, 2048), "float32", 1, 1500)
    for name in ("apply_mask", "masked_softmax"):
        for shape, dtype, kind in (
            ((12, 1024, 1024), "float32", "causal"),
            ((12, 1024, 1024), "bfloat16", "causal"),
            ((2, 3, 777, 777), "float32", "documents"),
            ((256, 8, 32, 32), "float32", "padding"),
        ):
            case = partial(under_jit, backend, name, shape, dtype, kind)
            yield f"jit {name} {kind} {shape} {dtype}", case


def _attention_cases(backend):
    case, usual = partial(partial, attention, backend), (1, 8, 4096, 64)
    for kind, target in (("window", 8), ("documents", 8), ("causal", 2)):
        yield f"attention {kind} 4096", case(kind, usual, target)
        yield f"attention {kind} 4096, new mask", case(kind, usual, target, how="new mask")
        yield f"attention {kind} 4096, backward", case(kind, usual, min(target, 5), how="backward")
        yield f"attention {kind} 4096, bfloat16", case(kind, usual, target, "bfloat16")
        yield f"attention {kind} 4099", case(kind, (1, 8, 4099, 64), target)
    yield "attention two-way documents 4096", case("two-way documents", usual, 8)
    yield "attention documents 4x2048, grouped", case("documents", (4, 8, 2048, 64), 4, kv_heads=2)
    for shape in ((1, 4, 16, 32), (256, 8, 32, 64), (32, 8, 130, 64), (8, 12, 512, 64)):
        yield f"attention short {shape}", case("padding", shape, 0.9)
        yield f"attention short {shape}, backward", case("padding", shape, 0.9, how="backward")
    for kind, step, target in (("causal", 32767, 0.9), ("causal", 4000, 2), ("window", 30000, 8)):
        for dtype in ("float32", "bfloat16"):
            decode = case(kind, (2, 8, 32768, 64), target, dtype, kv_heads=2, step=step)
            yield f"attention decode {kind} at {step} of 32768, {dtype}", decode


def cases(backend):
    if backend.library == "jax":
        yield from _score_cases(backend)
        yield from _attention_cases(backend)
