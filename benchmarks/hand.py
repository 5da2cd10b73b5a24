"""The fastest forms that a NumPy, CuPy, torch or JAX user would write by hand."""

import math
import sys

import numpy as np


def normal(backend, shape, dtype="float32"):
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    return backend.asarray(values, dtype)


def document_ids(length, count, seed=0):
    """`count` packed documents of uneven lengths."""
    shares = np.random.default_rng(seed).uniform(0.4, 1.6, count)
    return np.searchsorted(np.cumsum(shares) / shares.sum() * length, np.arange(length), "right")


def copier(backend, x):
    return x.clone if backend.library == "torch" else x.copy


def builder(backend, q_len, kv_len, offset=0):
    """Builds a causal mask."""
    xp, device = backend.module, backend.device
    if backend.library == "torch":
        if q_len == 1:
            return lambda: xp.arange(kv_len, device=device) <= offset
        return lambda: xp.ones(q_len, kv_len, dtype=xp.bool, device=device).tril_(offset)
    if q_len == 1:
        return lambda: xp.arange(kv_len) <= offset
    return lambda: xp.tri(q_len, kv_len, offset, dtype=bool)


def in_place(backend, x, hidden):
    if backend.library == "torch":
        return x.masked_fill_(hidden, -math.inf)
    backend.module.copyto(x, -math.inf, where=hidden)
    return x


def additive(backend, x, visible):
    zero = 0.0 if backend.library == "jax" else x.reshape(-1)[0] * 0  # for its dtype
    return backend.module.where(visible, zero, -math.inf)


def softmax(backend, x, visible):
    xp = backend.module
    x = xp.where(visible, x, -math.inf)
    if backend.library == "jax":
        return sys.modules["jax"].nn.softmax(x)
    if backend.library == "torch":
        return x.softmax(-1)
    x -= x.max(-1, keepdims=True)
    xp.exp(x, out=x)
    x /= x.sum(-1, keepdims=True)
    return x


def attention(backend, q, k, v, visible):
    if backend.library == "torch":
        sdpa = backend.module.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, visible, enable_gqa=q.shape[1] != k.shape[1])
    return softmax(backend, (q * q.shape[-1] ** -0.5) @ k.swapaxes(-1, -2), visible) @ v


def with_gradients(backend, function, *inputs):
    """Runs `function` on torch inputs, forward and backward."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    upstream = backend.module.ones_like(function(*inputs)).cumsum(-1).sin()
    return lambda: backend.module.autograd.grad(function(*inputs), inputs, upstream)
