"""Sharded JAX arrays, on four CPU devices. `test_meshes__jax.py` runs this."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import attnmask as am
import oracle

P, LENGTH = jax.P, 160
IDS = np.arange(LENGTH) // np.array([[50], [7], [160], [90]])
CELLS = (np.tri(LENGTH, dtype=bool) & (IDS[:, :, None] == IDS[:, None, :]))[:, None]


@pytest.fixture(params=["auto", "explicit", "explicit, not entered"])
def put(request):
    """Shards an array over a 2 x 2 mesh."""
    kind = AxisType.Auto if request.param == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
    with jax.set_mesh(mesh) if request.param == "explicit" else contextlib.nullcontext():
        yield lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec))


def documents(ids):
    return am.causal() & am.same_document(ids)


def run(function, *args):
    """The jitted results, and the collectives that move array data between devices."""
    program = jax.jit(function).lower(*args).compile()
    moves = re.findall(r" (all-gather|all-to-all|collective-permute)[\w-]*\(", program.as_text())
    moves += re.findall(r"= \(?f32\[\d.* (all-reduce)[\w-]*\(", program.as_text())
    return program(*args), set(moves)


def check(got, wanted, like):
    assert got.sharding.is_equivalent_to(like.sharding, got.ndim)
    np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.parametrize("spec", [P("x", "y"), P("x", None, "y"), P(None, None, ("x", "y"))])
def test_scores_keep_their_sharding_with_no_communication(put, spec):
    values = np.random.default_rng(0).standard_normal((4, 2, LENGTH, LENGTH), np.float32)
    scores, ids = put(values, spec), put(IDS, P(spec[0]))
    wanted = np.where(CELLS, values, -np.inf), oracle.softmax(values, CELLS)[0]

    def both(scores, ids):
        return am.apply_mask(scores, documents(ids)), am.masked_softmax(scores, documents(ids))

    jitted, moves = run(both, scores, ids)
    assert not moves
    for got, value in zip((*jitted, *both(scores, ids)), wanted * 2, strict=True):
        check(got, value, scores)
    padded = am.prefix_lm(flags=IDS == 0) & am.key_padding(IDS != 1) | am.same_chunk(8)
    for mask in (documents(IDS), padded):
        assert not run(am.masked_softmax, scores, mask)[1]
    causal, moves = run(am.apply_causal_mask, scores)
    assert not moves
    check(causal, np.where(np.tri(LENGTH), values, -np.inf), scores)


def test_softmax_over_sharded_keys_exchanges_only_row_statistics(put):
    scores = put(np.zeros((4, 2, LENGTH, LENGTH), np.float32), P("x", None, None, "y"))
    weights, moves = run(am.masked_softmax, scores, documents(IDS))
    assert moves == {"all-reduce"}
    check(weights, oracle.softmax(scores, CELLS)[0], scores)


@pytest.mark.parametrize(
    ("put", "spec"),
    [
        ("auto", P("x", "y")),
        ("explicit", P("x", "y")),
        ("explicit, not entered", P("x", None, "y")),
    ],
    indirect=["put"],
)
def test_attention(put, spec):
    qkv = oracle.qkv(0, 4, LENGTH, LENGTH)
    q, k, v = (put(x, spec) for x in qkv)
    wanted = oracle.attention(*qkv, CELLS)[0], *oracle.attention_gradients(*qkv, CELLS, qkv[0])

    def with_gradients(q, k, v, ids):
        output, pull_back = jax.vjp(lambda *x: am.attention(*x, documents(ids)), q, k, v)
        return output, *pull_back(q)

    results, moves = run(with_gradients, q, k, v, put(IDS, P("x")))
    for got, value in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, value, atol=1e-4)
    if spec == P("x", "y"):
        assert not moves
        check(results[0], wanted[0], q)
        window, moves = run(am.attention, q, k, v, am.causal())
        assert not moves
        check(window, oracle.attention(*qkv, np.tri(LENGTH, dtype=bool))[0], q)


def test_patterns_that_compute_on_their_sharded_data(put):
    x, rank = put(np.zeros((4, 1, 3, 1), np.float32), P("x")), put(np.array([2, 0, 1]), P())
    values = put(np.tile(np.float32([[1], [2], [4]]), (4, 1, 1, 1)), P("x"))

    @jax.jit
    def attend(x, values, lengths, parents):
        by_rank = am.from_function(lambda q, k: rank[k] <= rank[q])
        masks = am.same_document(lengths=lengths), am.tree(parents), by_rank
        return [am.attention(x, x, values, mask) for mask in masks]

    results = attend(
        x, values, *[put(np.tile(row, (4, 1)), P("x")) for row in ([2, 1], [-1, 0, 0])]
    )
    wanted = [[1.5, 1.5, 4], [1, 1.5, 2.5], [7 / 3, 2, 3]]
    np.testing.assert_allclose([np.asarray(x)[3, 0, :, 0] for x in results], wanted, rtol=1e-6)


def test_masks_are_built_beside_a_sharded_array(put):
    like = put(np.ones((4, 512, 512), np.float32), P("x", "y"))
    visible, bias = am.build_causal_mask(512, like=like), am.causal().additive(512, like=like)
    assert visible.devices() == bias.devices() == like.devices()
    np.testing.assert_array_equal(jnp.where(visible, like, -np.inf), like + bias)
    np.testing.assert_array_equal(visible, np.tri(512, dtype=bool))
    traced = jax.jit(lambda ids: documents(ids).dense(LENGTH))(put(IDS, P("x")))
    np.testing.assert_array_equal(traced, CELLS)


def test_a_mask_can_be_built_in_shards(put):
    rows = put(np.ones((512, 512)), P(("x", "y"))).sharding
    check(am.build_causal_mask(512, xp=jnp, device=rows), np.tri(512), put(np.ones(4), rows.spec))


@pytest.mark.parametrize("length", [8, 3000])
def test_results_stay_on_the_device_of_their_input(length):
    device = jax.devices()[2]
    x = jnp.ones((length, length), device=device)
    small = x[None, :200, :8]
    for result in (
        am.build_causal_mask(length, like=x),
        am.build_causal_mask(length, xp=jnp, device=device),
        am.causal().additive(length, like=x),
        am.apply_causal_mask(x),
        am.attention(small, small, small, am.causal()),
    ):
        assert result.devices() == {device}


def test_an_uncommitted_array_gives_a_mask_that_goes_with_any_other():
    elsewhere = jnp.ones((4, 4), device=jax.devices()[1])
    assert (elsewhere * am.build_causal_mask(4, like=jnp.ones(1))).sum() == 10


def test_shard_map_with_a_mask_that_differs_by_device():
    """Only the offset varies, and a long formula takes other loops than a short one."""
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    qkv, long = oracle.qkv(0, 1, 8, 300), am.causal()
    for size in range(1, 30):
        long |= am.sliding_window(size)

    def local(mask, q, k, v):
        mask = mask.at(offset=70 * jax.lax.axis_index("x"))
        return am.attention(q, k, v, mask), am.masked_softmax(q @ k[:, :1].mT, mask)

    for mask in (am.causal(), long):
        mapped = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P(), out_specs=P("x")))
        outputs, weights = mapped(mask, *qkv)
        for index in range(4):
            cells = np.tri(8, 300, 70 * index, dtype=bool)
            wanted = oracle.attention(*qkv, cells)[0][0]
            np.testing.assert_allclose(np.asarray(outputs)[index], wanted, atol=2e-5)
            np.testing.assert_array_equal(np.asarray(weights)[index, 0] > 0, cells)
