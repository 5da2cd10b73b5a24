"""Flax NNX modules hold their own random state and statistics."""

import jax
import numpy as np
import pytest
from flax import nnx

import attnmask as am


class Block(nnx.Module):
    def __init__(self, causal, batch_norm):
        rngs, self.causal = nnx.Rngs(0), causal
        self.embed, self.drop = nnx.Embed(30, 8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.norm = (nnx.BatchNorm if batch_norm else nnx.LayerNorm)(8, rngs=rngs)

    def __call__(self, ids):
        mask = nnx.make_causal_mask(ids) if self.causal else None
        return self.norm(self.drop(self.attend(self.embed(ids), mask=mask)))


@pytest.mark.parametrize(
    ("causal", "batch_norm", "verdict"),
    [(True, False, "ok"), (False, False, "leak"), (True, True, "leak")],
)
def test_training_mode_with_dropout(causal, batch_norm, verdict):
    model, ids = Block(causal, batch_norm), jax.numpy.arange(24).reshape(2, 12)
    assert am.check_causal(model, ids).verdict == verdict
    untouched = Block(causal, batch_norm)
    for _ in ("the random state", "the statistics"):
        np.testing.assert_array_equal(model(ids), untouched(ids))
        model.eval(), untouched.eval()


def test_a_jitted_function_is_traced_once():
    traces = []
    model = jax.jit(lambda x: traces.append(1) or x.cumsum(1))
    assert am.check_causal(model, jax.numpy.ones((2, 12, 3))).ok
    assert len(traces) == 1


def test_variables_that_a_pass_adds_do_not_stay():
    class Recording(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            return x.cumsum(1)

    model, x = Recording(), jax.numpy.ones((2, 6))
    assert am.check_causal(model, x).ok and not nnx.state(model)
    model(2 * x)
    assert am.check_causal(model, x).ok and (model.seen[...] == 2).all()
