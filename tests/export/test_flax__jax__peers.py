import jax
import jax.numpy as jnp
import pytest
from export.exported import square, with_own_keys
from export.test_jax__jax import close, seen
from flax import linen, nnx

import attnmask as am
from attnmask.export import to_jax


@pytest.mark.parametrize("api", [nnx, linen])
def test_every_pattern(api):
    x = jnp.zeros((2, 10, 2, 10))
    for mask, cells in square(10, 2, formulas=0):
        found = to_jax(mask, x, x)
        assert (seen(found, 2, 10, 10, api.dot_product_attention) == with_own_keys(cells)).all()


def test_nnx_takes_the_causal_flag():
    x = jnp.zeros((2, 4, 2, 4))
    found = to_jax(am.causal(), x, x, flags=True)
    assert found["mask"] is None
    assert (seen(found, 2, 4, 4, nnx.dot_product_attention) == jnp.tri(4, dtype=bool)).all()


def test_several_batch_axes():
    x, mask = jnp.ones((2, 3, 4, 1, 1)), am.key_padding(lengths=[1, 4])
    output = nnx.dot_product_attention(x, x, x.cumsum(2), **to_jax(mask, x, x))
    close(output[:, :, 0, 0, 0], [[1] * 3, [2.5] * 3])


def test_flax_modules():
    x, mask = (
        jax.random.normal(jax.random.key(0), (2, 5, 4)),
        am.causal() & am.key_padding(lengths=[5, 2], side="left"),
    )
    module = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    close(module(x, **to_jax(mask, x, x, axis=-2))[1, 3:], module(x[1:, 3:], is_causal=True)[0])
    old = linen.MultiHeadDotProductAttention(2)
    weights = old.init(jax.random.key(0), x)
    found = to_jax(am.causal(), x, x, axis=-2)
    close(
        old.apply(weights, x, **found),
        old.apply(weights, x, mask=linen.make_causal_mask(x[..., 0])),
    )


def test_from_dense_reads_flax_masks():
    valid = jnp.array([[1, 1, 0], [1, 1, 1]])
    keys = linen.make_attention_mask(jnp.ones_like(valid), valid)
    theirs = linen.combine_masks(linen.make_causal_mask(valid), keys)
    ours = am.causal() & am.key_padding(valid)
    assert (am.from_dense(theirs, convention="visible").dense(3) == ours.dense(3)).all()
    with pytest.raises(ValueError, match="hides nothing"):
        am.from_dense(theirs, convention="additive")
