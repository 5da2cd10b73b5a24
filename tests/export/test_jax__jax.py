import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export.exported import MEANS, placed, square, with_own_keys
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import attnmask as am
import oracle
from attnmask.export import to_jax, to_splash

attend = jax.nn.dot_product_attention


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-5, rtol=1e-4)


def seen(found, batch, q_len, kv_len, attend=attend):
    """The cells that attention really reads: each key's value is its own axis."""
    q, k = jnp.zeros((batch, q_len, 2, kv_len)), jnp.zeros((batch, kv_len, 2, kv_len))
    return np.asarray(attend(q, k, k + jnp.eye(kv_len)[:, None], **found)).swapaxes(1, 2) > 0


@pytest.mark.parametrize("name", MEANS)
def test_small_cases(name):
    mask, values, expected = MEANS[name]
    v, q = jnp.array(values, float)[None, :, None, None], jnp.zeros((1, len(expected), 1, 1))
    close(attend(q, 0 * v, v, **to_jax(mask, q, v)).ravel(), expected)
    if name in ("polarity", "window", "sinks"):
        cells = to_splash(mask, 128)[: len(values), : len(values)]
        close(cells @ np.array(values) / cells.sum(1), expected)


def test_every_pattern():
    x = jnp.zeros((2, 10, 2, 10))
    for mask, cells in square(10, 2, jnp.array):
        found = to_jax(mask, x, x)
        assert (seen(found, 2, 10, 10) == with_own_keys(cells)).all(), mask


def test_jax_itself_gives_an_empty_row_every_value():
    assert seen({"mask": jnp.zeros((3, 3), bool)}, 1, 3, 3).all()


def test_placements():
    for mask, cells, own in placed(80, 10):
        q, k = (np.zeros((2, length, 2, 4)) for length in cells.shape[2:])
        expected = with_own_keys(cells, own)
        if expected is None:
            with pytest.raises(ValueError, match="no key of its own"):
                to_jax(mask, q, k)
            continue
        found = to_jax(mask, q, k)
        visible = np.tri(*cells.shape[2:], dtype=bool) if found.get("is_causal") else found["mask"]
        assert (expected == (True if visible is None else np.asarray(visible))).all(), mask


def test_under_jit_with_one_trace():
    traces = []

    @jax.jit
    def run(mask, q, k, v):
        traces.append(mask)
        output, pull = jax.vjp(lambda q: attend(q, k, v, **to_jax(mask, q, k)), q)
        return output, pull(output)[0]

    arrays = oracle.qkv(0, 2, 3, 6)
    for offset, valid in [(0, [[0, 0, 1, 1, 1, 1], [0] * 6]), (3, [[1, 1, 1, 0, 0, 0], [1] * 6])]:
        mask = (am.causal() & am.key_padding(valid)).at(offset)
        output, gradient = run(mask, *[x.swapaxes(1, 2) for x in arrays])
        cells = with_own_keys(mask.dense(3, 6), np.eye(3, 6, offset, dtype=bool))
        close(output.swapaxes(1, 2), oracle.attention(*arrays, cells)[0])
        assert jnp.isfinite(gradient).all()
    assert len(traces) == 1


def test_a_trace_holds_no_dense_constant_and_still_checks_host_data():
    x = jnp.zeros((1, 64, 1, 2))
    mask = am.causal() & am.same_document(lengths=[30, 30])
    assert all(c.size <= 64 for c in jax.make_jaxpr(lambda x: to_jax(mask, x, x))(x).consts)
    with pytest.raises(ValueError, match="sees no key"):
        jax.jit(lambda x: to_jax(am.key_padding(lengths=0), x[:, :3], x))(x)


def test_three_axes_are_never_misread():
    x = jnp.zeros((1, 5, 4))
    with pytest.raises(ValueError, match="axis=-2"):
        to_jax(am.sliding_window(2), x, x)
    x = jnp.zeros((2, 5, 4))
    assert to_jax(am.sliding_window(2), x, x)["mask"].shape == (1, 2, 2)
    for mask in (am.key_padding(lengths=[1, 2]), am.same_document([0] * 5)):
        with pytest.raises(ValueError, match="axis=-2"):
            to_jax(mask, x, x)
    assert "is_causal" not in to_jax(am.causal(), x[:, :3], x)  # maybe 3 queries and 5 keys


def test_without_flax_a_causal_mask_is_a_flag(monkeypatch):
    monkeypatch.delitem(sys.modules, "flax.linen", raising=False)
    x = jnp.zeros((1, 5, 1, 4))
    assert to_jax(am.causal(), x, x) == {"mask": None, "is_causal": True}


def test_splash_reads_every_pattern():
    for mask, cells in square(128, None, formulas=3):
        assert (to_splash(mask, 128)[:, :] == with_own_keys(cells)).all(), mask
    mask = (am.causal() & am.same_document(lengths=[300, 100])).at("end")
    found, cells = to_splash(mask, 384, 512), mask.dense(384, 512)
    cells = with_own_keys(cells, np.eye(384, 512, 128, dtype=bool))
    for rows in (slice(0, 128), slice(128, 256), slice(256, 384), slice(100, 300)):
        for columns in (slice(0, 128), slice(384, 512), slice(5, 400)):
            assert (found[rows, columns] == cells[rows, columns]).all()


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        (am.causal(), splash.CausalMask),
        (am.sliding_window(100), splash.LocalMask),
        (am.bidirectional(), splash.FullMask),
        (am.causal() & am.same_document(lengths=[150, 130, 60]), splash.Mask),
    ],
)
def test_splash_in_interpret_mode(mask, kind):
    mask, arrays = mask.at("end"), oracle.qkv(0, 1, 256, 384, 2, 2, 128, 128)
    found = to_splash(mask, 256, 384, heads=2)
    assert isinstance(found.masks[0], kind)
    kernel = splash.make_splash_mha_single_device(found, interpret=True)
    cells = with_own_keys(mask.dense(256, 384), np.eye(256, 384, 128, dtype=bool))
    q, k, v = (jnp.asarray(x[0]) for x in arrays)
    output, pull = jax.vjp(lambda q: kernel(q * 128**-0.5, k, v), q)
    close(output, oracle.attention(*arrays, cells)[0][0])
    close(pull(output)[0], oracle.attention_gradients(*arrays, cells, np.array(output)[None])[0][0])


def test_splash_refusals():
    for mask, sizes, message in [
        (am.causal(), (100,), "whole blocks"),
        (am.key_padding(lengths=[1, 2]), (128,), "batch of 2"),
        (am.key_padding(lengths=0), (128, 256), "sees no key"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_splash(mask, *sizes)
    with pytest.raises(ValueError, match="on the host"):
        jax.jit(lambda n: to_splash(am.prefix_lm(n), 128))(3)


@pytest.mark.parametrize("offset", [0, 5])
def test_patterns_equal_splashs_own(offset):
    for ours, theirs in [
        (am.causal().at(offset), splash.CausalMask((9, 14), offset)),
        (am.sliding_window(4).at(offset), splash.LocalMask((9, 14), (3, 0), offset)),
        (am.band(2, 1).at(offset), splash.LocalMask((9, 14), (2, 1), offset)),
        (am.band(2, None).at(offset), splash.LocalMask((9, 14), (2, None), offset)),
        (am.causal() & am.same_chunk(4), splash.splash_attention_mask.ChunkedCausalMask((9, 9), 4)),
        (am.bidirectional(), splash.FullMask((9, 14))),
    ]:
        assert (ours.dense(*theirs.shape) == theirs[:, :]).all(), ours
        assert (
            am.from_dense(theirs[:, :], convention="visible").dense(*theirs.shape) == theirs[:, :]
        ).all()
