"""Build, apply and softmax as compiled programs, and the two ways round the compiler."""

import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnmask as am
import oracle
from attnmask._backends import on_numpy
from attnmask._backends.on_jax import host, rolled, traced


@pytest.mark.parametrize("operation", [am.apply_mask, am.masked_softmax])
def test_new_values_do_not_trace_again(operation):
    traces, scores = [], jnp.zeros((2, 4, 2, 4))

    @jax.jit
    def program(mask):
        traces.append(1)
        return operation(scores, mask)

    for ids, length, offset, wanted in (
        ([0, 0, 1, 1], 4, 2, [[0, 0, 1, 0], [0, 0, 1, 1]]),
        ([5, 5, 5, 2], 2, 1, [[1, 1, 0, 0], [1, 1, 0, 0]]),
    ):
        mask = am.causal() & am.same_document([ids] * 2) & am.key_padding(lengths=length)
        result = program(mask.at(offset=offset))[1, 3]
        assert (result >= (0 if operation is am.apply_mask else 0.1)).tolist() == wanted
    assert len(traces) == 1


def test_a_mask_returned_from_jit_is_the_same_mask():
    mask = (am.causal() & am.same_document([0, 0, 1, 1]) & am.key_padding(lengths=3)).at(offset=2)
    returned = jax.jit(lambda mask: mask)(mask)
    assert returned == mask
    assert (returned & am.causal().at(offset=2)).dense(2, 4).tolist() == [[0, 0, 1, 0]] * 2


def test_a_mask_made_before_jax_is_imported():
    code = (
        "import attnmask as am; mask = am.same_document([0, 0, 1]) & am.causal(); import jax;"
        "print(jax.jit(am.apply_mask)(jax.numpy.zeros((3, 3)), mask).ravel().tolist().count(0))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "4"


def test_gradients_are_zero_at_hidden_scores_and_finite_in_empty_rows():
    scores = jnp.array([[0, 0, np.nan], [np.inf, 200, 0]])
    mask = am.from_dense([[1, 1, 0], [0, 0, 0]], convention="visible")
    first = jax.grad(lambda x: am.masked_softmax(x, mask)[:, 0].sum())
    assert first(scores).tolist() == [[0.25, -0.25, 0], [0, 0, 0]]
    pushed = jax.jvp(lambda x: am.apply_mask(x, mask), (scores,), (jnp.ones((2, 3)),))[1]
    assert pushed.tolist() == [[1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_softmax_of_enough_rows_for_the_fused_kernel(dtype):
    scores = jnp.asarray(np.random.default_rng(0).standard_normal((2, 200, 12, 12)), dtype)
    valid = np.arange(12) >= np.array([[0], [5]])
    mask, cells = am.causal() & am.key_padding(valid), np.tri(12, dtype=bool) & valid[:, None, None]
    wanted, scores = oracle.softmax(np.float32(scores), cells)[0], jnp.where(cells, scores, np.nan)
    atol = 1e-6 if dtype == jnp.float32 else 4e-3
    np.testing.assert_allclose(np.float32(am.masked_softmax(scores, mask)), wanted, atol=atol)
    entropy = jax.grad(lambda x: jax.scipy.special.entr(am.masked_softmax(x, mask)).sum())(scores)
    assert np.isfinite(np.float32(entropy)).all()
    assert not np.where(cells, 0, np.float32(entropy)).any()
    wanted[1, 7, 9] = np.where(cells[1, 0, 9], np.nan, 0)
    for value in (np.nan, np.inf):
        weights = am.masked_softmax(scores.at[1, 7, 9, 6].set(value), mask)
        np.testing.assert_allclose(np.float32(weights), wanted, atol=atol)


@pytest.mark.parametrize("seed", range(8))
def test_stored_vectors_give_the_same_cells(seed, monkeypatch):
    monkeypatch.setattr(traced, "_STORE_FROM", 0)
    mask, cells = oracle.draw(seed, sizes=(70, 90))
    scores = jnp.ones((2, 4, *cells.shape[-2:]))
    got = jax.jit(lambda x, mask: am.apply_mask(x, mask, fill=0))(scores, mask)
    np.testing.assert_array_equal(got, np.broadcast_to(cells, scores.shape))


@pytest.mark.parametrize("offset", ["end", 30])
def test_a_part_of_a_dense_array(offset):
    table = np.random.default_rng(0).random((2, 1, 100, 100)) < 0.5
    mask = am.from_dense(table, convention="visible").at(offset)
    got = am.apply_mask(jnp.ones((2, 3, 70, 100)), mask, fill=0)
    np.testing.assert_array_equal(got[:, 2:], table[:, :, 30:])


def test_vmap_over_offsets():
    rows = jax.vmap(lambda at: am.apply_causal_mask(jnp.ones((1, 3)), offset=at, fill=0))
    assert rows(jnp.arange(3))[:, 0].tolist() == np.tri(3).tolist()


def test_what_traced_data_does_not_cover_is_hidden():
    build = jax.jit(lambda ids, at: am.same_document(ids).at(offset=at).dense(2, 3))
    assert build(jnp.zeros(3, int), 2).tolist() == [[True] * 3, [False] * 3]


def test_the_sign_of_a_zero_fill_is_kept():
    signs = [np.signbit(am.apply_causal_mask(jnp.ones((2, 2)), fill=x)[0, 1]) for x in (0.0, -0.0)]
    assert signs == [False, True]


def test_a_function_sees_todays_closure():
    keys = [1]
    mask = am.from_function(lambda q, k: k < keys[0])
    for keys[0] in (1, 2):
        assert am.apply_mask(jnp.ones((3, 3)), mask, fill=0).sum() == 3 * keys[0]
        assert mask.dense(3, xp=jnp).sum() == 3 * keys[0]


def test_export_with_a_dynamic_length():
    def model(x):
        weights = am.masked_softmax(am.apply_causal_mask(x @ x.mT), am.sliding_window(2))
        return weights @ x, am.attention(x, x, x, am.sliding_window(2), scale=1)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, t, 2"), jnp.float32)
    x = oracle.qkv(0, 1, 5, 5, width=2)[0]
    wanted = oracle.attention(x, x, x, np.eye(5, dtype=bool) | np.eye(5, k=-1, dtype=bool), 1)[0]
    for got in jax.export.export(jax.jit(model))(spec).call(x):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("mask", [am.causal(), am.from_function(lambda q, k: q > k)], ids=repr)
def test_a_mask_too_large_fails_at_once(mask):
    for make in (mask.dense, mask.additive):
        with pytest.raises((MemoryError, jax.errors.JaxRuntimeError)):
            make(1 << 25, xp=jnp)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_large_eager_results_come_from_numpy_and_act_like_any_other(dtype, monkeypatch):
    calls, apply = [], on_numpy.apply
    monkeypatch.setattr(host, "_LARGE", 0)
    monkeypatch.setattr(on_numpy, "apply", lambda *args: calls.append(apply(*args)) or calls[-1])
    scores, mask = jnp.ones((2, 200, 200), dtype), am.causal() & am.key_padding(lengths=[9, 150])
    masked = am.apply_mask(scores, mask)
    assert masked.unsafe_buffer_pointer() == calls[0].ctypes.data
    assert (masked.dtype, masked.committed) == (scores.dtype, scores.committed)
    wanted = np.array(jax.jit(lambda: am.apply_mask(scores, mask))())
    assert len(calls) == 1
    for donated in (scores, masked):
        result = jax.jit(jnp.negative, donate_argnums=0)(donated)
    np.testing.assert_array_equal(-result, wanted)


def test_large_eager_masks_come_from_numpy(monkeypatch):
    drawn, draw = [], host.draw
    monkeypatch.setattr(host, "_LARGE", 0)
    monkeypatch.setattr(host, "draw", lambda *args: drawn.append(draw(*args)))
    mask = am.causal() & am.key_padding([[0, 1]])
    assert mask.dense(2, xp=jnp).tolist() == [[[[False, False], [False, True]]]]
    bias = mask.additive(2, xp=jnp, dtype=jnp.bfloat16, fill=-8)
    assert (bias.dtype, bias.tolist(), len(drawn)) == (jnp.bfloat16, [[[[-8, -8], [-8, 0]]]], 2)


def test_a_traced_build_is_no_constant(monkeypatch):
    monkeypatch.setattr(host, "_LARGE", 0)
    assert not jax.make_jaxpr(lambda: am.build_causal_mask(1024, xp=jnp))().consts
    np.testing.assert_array_equal(am.build_causal_mask(1024, xp=jnp), np.tri(1024, dtype=bool))


def test_every_pattern_in_one_long_formula():
    """Traced data, in the loops that stand in for a formula written out."""
    patterns = oracle.Patterns(random.Random(3), 140, 2)
    names = [name for name in oracle.NAMES if name not in ("tree", "bidirectional")]
    spec = patterns.causal()
    for first, second, third in zip(names, names[1:] + names, names[5:] + names, strict=False):
        a, b, c = (getattr(patterns, name)() for name in (first, second, third))
        spec = (spec | (a & b)) & ~(c & patterns.dilated() & ~a)
    keys = [list(range(140))] * 2
    mask, cells = spec.mask.at(offset=5), spec.cells([range(5, 140)] * 2, keys)
    assert rolled.is_long(am._masks.mask.place(mask, 135, 140))
    assert 0.02 < cells.mean() < 0.98
    qkv = oracle.qkv(0, 2, 135, 140)
    got, output = jax.jit(lambda m, *x: (m.dense(135, 140), am.attention(*x, m)))(mask, *qkv)
    np.testing.assert_array_equal(got, cells)
    np.testing.assert_allclose(output, oracle.attention(*qkv, cells)[0], atol=1e-5)
