"""Attention's paths: right under every transformation, at a cost that follows the visible cells."""

import functools
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnmask as am
import oracle
from attnmask._backends import blocks, on_jax
from attnmask._backends.on_jax import fused, paths, schedule, sharding

LENGTH = 300
IDS = np.arange(LENGTH) // np.array([[70], [11]])
WINDOW = np.tri(LENGTH, dtype=bool) & ~np.tri(LENGTH, k=-40, dtype=bool)


def documents(ids):
    return np.tri(ids.shape[-1], dtype=bool) & (ids[:, None, :, None] == ids[:, None, None, :])


def differentiate(q, k, v, mask, d_output, d_lse):
    results, pull_back = jax.vjp(lambda *x: am.attention(*x, mask, return_lse=True), q, k, v)
    return *results, *pull_back((d_output, d_lse))


def compare(function, mask, cells, qkv, atol=5e-5):
    """Results and gradients. What is hidden from everyone, and idle queries, hold NaN and inf."""
    wanted = oracle.attention(*qkv, cells)
    upstream = [np.random.default_rng(1).standard_normal(x.shape, np.float32) for x in wanted]
    wanted += oracle.attention_gradients(*qkv, cells, *upstream)
    unseen, idle = ~cells.any(-2)[..., None], ~cells.any(-1)[..., None]
    spoiled = map(np.where, (idle, unseen, unseen), (np.nan, np.inf, np.nan), qkv)
    got = function(*map(jnp.asarray, spoiled), mask, *[x.astype(qkv[0].dtype) for x in upstream])
    for result, value in zip(got, wanted, strict=True):
        np.testing.assert_allclose(result, value, atol=atol, err_msg=repr(mask))


def pretend(monkeypatch, cpu=True, spread=False):
    monkeypatch.setattr(sharding, "machine_of", lambda *_: sharding.Machine(cpu, spread))


@pytest.fixture
def loop(monkeypatch):
    """Sends these small inputs through the loop, as large ones go."""
    monkeypatch.setattr(paths, "_WHOLE_BYTES", 0)
    on_jax._attention.clear_cache()
    yield
    on_jax._attention.clear_cache()


@pytest.mark.parametrize("seed", range(6))
def test_random_masks_with_traced_data(seed, monkeypatch, loop):
    """In the loop of one CPU, that of an accelerator, and that of several devices."""
    pretend(monkeypatch, cpu=seed % 3 != 1, spread=seed % 3 == 2)
    mask, cells = oracle.draw(seed, sizes=(150, 270))
    qkv = oracle.qkv(seed, 2, *cells.shape[-2:], heads=8, v_width=5)
    compare(jax.jit(lambda *x: differentiate(*x)), mask, cells, qkv)


def test_a_band_goes_on_from_one_step_to_the_next(loop):
    """Four tiles a step, over bands of one to three tiles, with scores that need the shift."""
    q, k, v = oracle.qkv(0, 2, LENGTH, LENGTH, heads=2)
    mask = am.causal() & am.key_padding(lengths=[LENGTH, 0])
    cells = np.tri(LENGTH, dtype=bool) & np.array([True, False])[:, None, None, None]
    compare(differentiate, mask, cells, (30 * q, k, v), atol=3e-3)


@pytest.mark.parametrize("length", [200, LENGTH])
def test_short_sequences_take_one_product_that_no_hidden_value_spoils(length, steps):
    """With enough rows for XLA's fused kernel, some of them empty, and grouped heads."""
    qkv = oracle.qkv(0, 2, length, length, heads=12, kv_heads=6, v_width=16)
    valid = np.arange(length) >= np.array([[0], [30]])
    mask, cells = (
        am.causal() & am.key_padding(valid),
        np.tri(length, dtype=bool) & valid[:, None, None],
    )
    results = am.attention(*map(jnp.asarray, qkv), mask, return_lse=True)
    for got, wanted in zip(results, oracle.attention(*qkv, cells), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    jax.effects_barrier()
    assert not steps
    spoiled = jnp.where(valid[:, None, :, None], qkv[2], np.inf)
    output = am.attention(*map(jnp.asarray, qkv[:2]), spoiled, mask)
    np.testing.assert_allclose(output, results[0], atol=1e-5)
    compare(jax.jit(differentiate), mask, cells, qkv)


def test_short_sequences_under_vmap_and_in_forward_mode(monkeypatch):
    monkeypatch.setattr(fused, "_SMALL", 0)
    q, k, v = oracle.qkv(0, 2, 3, 3)
    valid = np.array([[True, True, True], [True, True, False]])
    wanted = oracle.attention(q, k, v, np.repeat(valid[:, None, None], 3, 2))[0]
    v[1, :, 2] = np.nan

    def attend(v):
        return jax.vmap(lambda *x: am.attention(*x[:3], am.key_padding(x[3])))(q, k, v, valid)

    for got in (attend(v), *jax.jvp(attend, (v,), (v,))):  # it is linear in v
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_x64(loop):
    with jax.enable_x64():
        qkv = [np.float64(x) for x in oracle.qkv(0, 2, LENGTH, LENGTH)]
        mask = am.causal() & am.same_document(IDS)
        compare(jax.jit(differentiate), mask, documents(IDS), qkv, atol=1e-12)
        single = jnp.ones((1, LENGTH, 4), jnp.float32)
        assert am.attention(single, single, single, am.causal()).dtype == jnp.float32


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("length", [100, LENGTH])
def test_half_precision_accumulates_in_float32(dtype, length, loop):
    qkv = [jnp.asarray(x, dtype) for x in oracle.qkv(0, 1, length, length)]
    cells = WINDOW[:length, :length]
    upstream = jnp.ones_like(qkv[0]), jnp.zeros(qkv[0].shape[:3])
    output, lse, *grads = differentiate(*qkv, am.sliding_window(40), *upstream)
    assert {x.dtype for x in (output, *grads)} == {jnp.dtype(dtype)}
    wanted = oracle.attention(*qkv, cells)
    np.testing.assert_allclose(np.float32(output), wanted[0], atol=2e-2)
    np.testing.assert_allclose(lse, wanted[1], atol=1e-5)
    wanted = oracle.attention_gradients(*qkv, cells, np.ones(output.shape))
    for got, value in zip(grads, wanted, strict=True):
        np.testing.assert_allclose(np.float32(got), value, atol=5e-2)


def test_a_visible_nan_stays_in_the_rows_that_see_it(loop):
    q, k, v = oracle.qkv(0, 2, LENGTH, LENGTH, heads=2)
    k[0, :, 130], q[0, :, 299] = np.nan, np.nan
    output = am.attention(*map(jnp.asarray, (q, k, v)), am.sliding_window(40))
    spoiled = np.isnan(output).any(axis=(1, 3))
    assert np.flatnonzero(spoiled).tolist() == [*range(130, 170), 299]


@pytest.mark.parametrize("length", [128, LENGTH])
def test_a_row_of_nan_is_not_taken_for_an_empty_one(length):
    x = jnp.ones((1, 4, length, 8))
    output, lse = am.attention(np.nan * x, x, x, am.causal(), return_lse=True)
    assert np.isnan(lse).all()
    assert np.isnan(am.merge_attention([output, x], [lse, x[..., 0]])[0]).all()


def test_vmap_over_masks_and_inputs():
    qkv = oracle.qkv(0, 2, LENGTH, LENGTH)

    def loss(q, k, v, ids):
        return am.attention(q, k, v, am.causal() & am.same_document(ids)).sum()

    grads = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2))))(*qkv, IDS)
    wanted = oracle.attention_gradients(*qkv, documents(IDS), np.ones(qkv[0].shape))
    for got, value in zip(grads, wanted, strict=True):
        np.testing.assert_allclose(got, value, atol=5e-5)
    first = [jnp.asarray(x[0]) for x in qkv]
    sums = jax.vmap(jax.vmap(lambda ids: loss(*first, ids)))(IDS[:, None])
    wanted = oracle.attention(*[x[:1] for x in qkv], documents(IDS))[0].sum((1, 2, 3))
    np.testing.assert_allclose(sums[:, 0], wanted, rtol=1e-4)


def test_strict_settings():
    x, mask = jnp.ones((2, 2, LENGTH, 4)), am.causal() & am.key_padding(lengths=[0, 50])
    ranks, dtypes = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with ranks, dtypes, jax.checking_leaks(), jax.debug_nans(True):
        grad = jax.grad(lambda v: am.attention(x, x, v, mask).sum())(x)
        weights = am.masked_softmax(x @ x.mT, mask)
    np.testing.assert_allclose(grad[..., 0], weights.sum(2), rtol=1e-5)


def test_checkpoint_inside_scan():
    q, k, v = map(jnp.asarray, oracle.qkv(0, 2, LENGTH, LENGTH))

    @jax.grad
    def gradient(v):
        layer = jax.checkpoint(lambda ids: am.attention(q, k, v, mask(ids)))
        return jax.lax.map(layer, IDS[None]).sum()

    def mask(ids):
        return am.causal() & am.same_document(ids)

    wanted = oracle.attention_gradients(q, k, v, documents(IDS), np.ones(q.shape))[2]
    np.testing.assert_allclose(gradient(v), wanted, atol=5e-5)


@pytest.fixture
def steps(monkeypatch):
    """Counts the tiles that the loops really visit."""
    seen = []

    def counted(function):
        def call(xp, q, *rest):
            jax.debug.callback(lambda: seen.append(len(q)))
            return function(xp, q, *rest)

        return call

    for name in ("attend_part", "attend_backward"):
        monkeypatch.setattr(blocks, name, counted(getattr(blocks, name)))
    jax.clear_caches()
    yield seen
    jax.clear_caches()


def test_work_follows_traced_data_forward_and_backward(steps):
    x = jnp.ones((1, 8, 1024, 4))

    @jax.jit
    def train(x, ids):
        return jax.grad(lambda x: am.attention(x, x, x, am.same_document(ids)).sum())(x)

    for ids, tiles in ((np.arange(1024) // 128, 8), (np.zeros(1024), 64), (-np.ones(1024), 0)):
        steps.clear()
        train(x, np.int32(ids)).block_until_ready()
        jax.effects_barrier()
        assert sum(steps) == 2 * tiles
    assert train._cache_size() == 1


def test_decode_steps_read_only_the_window_and_trace_once(steps):
    q, k, v = oracle.qkv(0, 1, 1, 20_000, heads=8)
    decode = jax.jit(lambda q, k, v, at: am.attention(q, k, v, am.sliding_window(99).at(offset=at)))
    for at in (0, 530, 19_999):
        cells = np.abs(np.arange(20_000) - (at - 49))[None] <= 49
        cache = [np.where(cells.T, x, np.nan) for x in (k, v)]
        steps.clear()
        wanted = oracle.attention(q, k, v, cells)[0]
        np.testing.assert_allclose(decode(q, *cache, at), wanted, atol=1e-5)
        jax.effects_barrier()
        assert 1 <= sum(steps) <= 2
    assert decode._cache_size() == 1


def lowered(length, mask, heads=8):
    x = jax.ShapeDtypeStruct((1, heads, length, 64), jnp.float32)
    loss = jax.grad(lambda *qkv: am.attention(*qkv, mask).sum(), (0, 1, 2))
    return jax.jit(loss).lower(x, x, x)


@pytest.mark.parametrize("cpu", [True, False])
def test_the_program_does_not_grow_with_the_tiles(cpu, monkeypatch):
    pretend(monkeypatch, cpu)
    texts = [lowered(n, am.sliding_window(256)).as_text() for n in (4096, 131072)]
    assert texts[0].count("\n") == texts[1].count("\n")


def test_an_accelerator_takes_a_fixed_number_of_steps_for_a_window():
    for length in (4096, 32768, 1 << 20):
        grid = am._masks.mask.place(am.sliding_window(256), length)
        shape = schedule._shape_for(grid, 2, 8, sharding.Machine(cpu=False, spread=False))
        assert 2 * np.count_nonzero(am.sliding_window(256).tiles(length)) <= 3 * shape.step


def test_memory_at_131072_tokens():
    program = lowered(131072, am.sliding_window(256), heads=2).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * (2 * 131072 * 64 * 4)
    x, values = jnp.zeros((1, 131072, 1)), jnp.arange(131072.0)[None, :, None]
    output = am.attention(x, x, values, am.sliding_window(3))
    np.testing.assert_allclose(output[0, 2:, 0], np.arange(1, 131071), rtol=1e-6)


def test_float32_products_are_exact_unless_the_user_says_otherwise():
    def precisions():
        text = "".join(lowered(length, am.causal()).as_text() for length in (16, 512))
        found = re.findall(r"dot_general.*precision = \[(\w+)", text)
        assert len(found) == text.count("dot_general")
        return set(found)

    assert precisions() == {"HIGHEST"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {"HIGH"}


def test_a_function_sees_todays_closure_and_may_close_over_tracers():
    qkv = [jnp.asarray(x) for x in oracle.qkv(0, 1, LENGTH, LENGTH)]
    reach = [40]
    mask = am.causal() & am.from_function(lambda q, k: q - k < reach[0])
    np.testing.assert_allclose(
        am.attention(*qkv, mask), oracle.attention(*qkv, WINDOW)[0], atol=1e-5
    )
    reach[0] = 1
    np.testing.assert_allclose(am.attention(*qkv, mask)[:, ::2], qkv[2], atol=1e-6)

    @jax.jit
    def attend(v, ids):
        mask = am.causal() & am.from_function(lambda q, k: ids[q] == ids[k])
        return am.attention(*qkv[:2], v, mask).sum()

    wanted = oracle.attention_gradients(*qkv, documents(IDS[:1]), np.ones(qkv[0].shape))[2]
    np.testing.assert_allclose(jax.grad(attend)(qkv[2], IDS[0]), wanted, atol=5e-5)


def test_a_function_sees_the_arrays_of_todays_inner_jit():
    def by(ids):
        return jax.jit(lambda q, k: ids[q] == ids[k])

    x, rules = jnp.arange(2.0).reshape(2, 1), []
    mask = am.from_function(lambda q, k: rules[-1](q, k))
    for ids, wanted in (([0, 0], [0.5, 0.5]), ([0, 1], [0, 1])):
        rules.append(by(jnp.array(ids)))
        assert am.attention(0 * x, x, x, mask).ravel().tolist() == wanted


def test_a_new_lambda_for_the_same_rule_compiles_nothing():
    x, sizes = jnp.arange(2.0).reshape(2, 1), set()
    for ids, wanted in (([0, 0], [0.5, 0.5]), ([0, 1], [0, 1])):
        mask = am.from_function(lambda q, k, ids=ids: jnp.array(ids)[q] == jnp.array(ids)[k])
        assert am.attention(0 * x, x, x, mask).ravel().tolist() == wanted
        sizes.add(on_jax._attention._cache_size())
    assert len(sizes) == 1


def test_a_traced_scale_or_fill_is_refused_by_name():
    with pytest.raises(TypeError, match="traced scale, multiply q"):
        jax.jit(lambda x: am.attention(x, x, x, am.causal(), scale=1 / jnp.sqrt(2)))(np.eye(2))
    with pytest.raises(TypeError, match="fill must be a plain number"):
        jax.jit(lambda x: am.apply_causal_mask(x, fill=x.min()))(np.eye(2))


def test_thousands_of_terms():
    diagonals = [am.band(3 * i, 0) & ~am.band(3 * i - 1, 0) for i in range(1, 1000)]
    mask = functools.reduce(operator.or_, diagonals)
    distance = np.subtract.outer(np.arange(150), np.arange(150))
    cells = (distance > 0) & (distance % 3 == 0)
    compare(differentiate, mask, cells, oracle.qkv(0, 1, 150, 150))
    np.testing.assert_array_equal(mask.dense(150, xp=jnp), cells)


@pytest.mark.parametrize("length", [200, LENGTH])
def test_one_product_inside_shard_map(length):
    """Only the mask varies, and the branches must agree about that."""
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    q, k, v = oracle.qkv(0, 1, length, length, heads=24, kv_heads=24, v_width=8)

    def local(q, k, v):
        mask = am.causal().at(offset=jax.lax.axis_index("x"))
        return am.attention(q, k, v, mask), am.masked_softmax(q @ k.mT / 3, mask) @ v

    results = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x")))(
        q, k, v
    )
    for got, scale in zip(results, (None, 1 / 3), strict=True):
        wanted = oracle.attention(q, k, v, np.tri(length, dtype=bool), scale)[0]
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_one_hidden_key():
    """XLA drops a reduction over one entry, and its starting value with it."""
    x = jnp.ones((1, 1))
    output, lse = am.attention(x, x, x, am.key_padding([0]), return_lse=True)
    assert (output.item(), lse.item()) == (0, -np.inf)
