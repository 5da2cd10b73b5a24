"""Softmax, attention and merging, on the inputs where mask code tends to go wrong."""

import itertools
import math

import numpy as np
import pytest

import attnmask as am
import oracle

EAGER = pytest.param("eager", marks=pytest.mark.only("numpy", "torch"))
pytestmark = [
    pytest.mark.usefixtures("planning"),
    pytest.mark.parametrize("planning", ["usual", EAGER], indirect=True),
]

V4 = [1.0, 2.0, 4.0, 8.0]


def means(xp, mask, values, queries=None):
    """With Q = K = 0, each output is the mean of the values that it may see."""
    v = xp.asarray(np.reshape(values, (1, 1, -1, 1)))
    q, k = (xp.asarray(np.zeros((1, 1, n, 1))) for n in (queries or len(values), len(values)))
    return xp.read(am.attention(q, k, v, mask)).ravel()


@pytest.mark.parametrize(
    ("mask", "values", "expected"),
    [
        (am.causal() & am.same_document(position_ids=[0, 1, 0, 1]), V4, [1, 1.5, 4, 6]),
        (am.causal() & am.key_padding([0, 1, 1]), V4[:3], [0, 2, 3]),
        (am.causal().at(offset="end"), V4, [7 / 3, 3.75]),
        (am.key_padding([1, 0]), [1.0, math.nan], [1]),
        (am.sliding_window(2), V4, [1, 1.5, 3, 6]),
        (am.sliding_window(1, sinks=2), V4, [1, 1.5, 7 / 3, 11 / 3]),
        (am.causal().at(q_positions=[2, 3], kv_positions=[0, 2]), V4[:2], [1.5, 1.5]),
    ],
    ids=str,
)
def test_known_faults(xp, mask, values, expected):
    np.testing.assert_allclose(means(xp, mask, values, len(expected)), expected, rtol=1e-6)


def test_a_very_low_score_still_beats_a_hidden_one(xp):
    weights = am.masked_softmax(xp.asarray([[-20000.0, 0.0], [0.0, 0.0]]), am.causal())
    assert xp.read(weights).tolist() == [[1, 0], [0.5, 0.5]]


def test_each_sample_gets_its_own_mask(xp):
    zeros, v = np.zeros((2, 2, 1, 1)), np.broadcast_to([[1.0], [2.0]], (2, 2, 2, 1))
    output = am.attention(*map(xp.asarray, (zeros, v * 0, v)), am.key_padding([[1, 0], [1, 1]]))
    assert xp.read(output).reshape(2, 2).tolist() == [[1, 1], [1.5, 1.5]]


@pytest.mark.parametrize("size", [3, 100, 300])
@pytest.mark.parametrize("mask", [am.causal(), am.bidirectional()], ids=str)
def test_a_visible_nan_stays_in_its_row(xp, size, mask):
    q, k, v = oracle.qkv(0, 1, size, size)
    for row in (0, size - 1):
        spoiled = q.copy()
        spoiled[:, :, row] = np.nan
        output = xp.read(am.attention(*map(xp.asarray, (spoiled, k, v)), mask))
        assert (np.isnan(output) == (np.arange(size) == row)[:, None]).all()
    scores = np.zeros((size, size))
    scores[1, 0] = np.nan
    weights = xp.read(am.masked_softmax(xp.asarray(scores), mask))
    assert (np.isnan(weights) == (mask.dense(size) & (np.arange(size) == 1)[:, None])).all()
    assert not weights[~mask.dense(size)].any()


@pytest.mark.parametrize("spread", [30, 1e4])
def test_large_scores(xp, spread):
    q, k, v = oracle.qkv(0, 2, 130, 130)
    q, k, mask = np.round(q * spread), np.round(k), am.sliding_window(70)  # exact products
    got = am.attention(*map(xp.asarray, (q, k, v)), mask, scale=1, return_lse=True)
    for ours, expected in zip(got, oracle.attention(q, k, v, mask.dense(130), 1), strict=True):
        np.testing.assert_allclose(xp.read(ours), expected, rtol=1e-5, atol=1e-5)


def test_later_tokens_change_no_bit_of_earlier_outputs(xp):
    q, k, v = oracle.qkv(0, 1, 200, 200)
    changed = [np.concatenate([x[:, :, :150], 1e3 * x[:, :, 150:]], axis=2) for x in (q, k, v)]
    a, b = (xp.read(am.attention(*map(xp.asarray, x), am.causal())) for x in ((q, k, v), changed))
    np.testing.assert_array_equal(a[:, :, :150], b[:, :, :150])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_accumulates_in_float32(xp, dtype):
    keys = 70_000  # the sum of the weights exceeds float16, and stalls in bfloat16
    q, k, v = (xp.asarray(np.ones((1, n, 2)), dtype) for n in (1, keys, keys))
    output, lse = am.attention(q * 0, k, v, am.causal().at("end"), return_lse=True)
    assert output.dtype == q.dtype
    assert lse.dtype == xp.dtype("float32")
    np.testing.assert_allclose(xp.read(output), 1, rtol=1e-2)
    np.testing.assert_allclose(xp.read(lse), math.log(keys), rtol=1e-4)
    weights = am.masked_softmax(k[..., 0], am.bidirectional())
    assert weights.dtype == q.dtype
    np.testing.assert_allclose(xp.read(weights), 1 / keys, rtol=1e-2)


@pytest.mark.parametrize("lead", [(), (4,), (2, 3, 4)])
def test_any_leading_axes(xp, lead):
    q, k, v = oracle.qkv(0, math.prod(lead), 5, 5, heads=1, kv_heads=1)
    got = am.attention(*(xp.asarray(x.reshape(*lead, 5, 8)) for x in (q, k, v)), am.causal())
    expected = oracle.attention(q, k, v, np.tri(5, dtype=bool))[0].reshape(*lead, 5, 8)
    np.testing.assert_allclose(xp.read(got), expected, atol=1e-6)


def test_keys_shared_by_the_batch(xp):
    q, k, v = oracle.qkv(0, 3, 5, 9)
    got = am.attention(*map(xp.asarray, (q, k[:1], v[:1])), am.first_keys([1, 5, 9]))
    visible = np.arange(9) < np.reshape([1, 5, 9], (3, 1, 1, 1))
    np.testing.assert_allclose(
        xp.read(got), oracle.attention(q, k[:1], v[:1], visible)[0], atol=1e-6
    )


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_nothing_to_attend_to(xp, batch, q_len, kv_len):
    inputs = map(xp.asarray, oracle.qkv(0, batch, q_len, kv_len, v_width=5))
    output, lse = map(xp.read, am.attention(*inputs, am.bidirectional(), return_lse=True))
    np.testing.assert_array_equal(output, np.zeros((batch, 4, q_len, 5), np.float32), strict=True)
    np.testing.assert_array_equal(lse, np.full((batch, 4, q_len), -np.inf, np.float32), strict=True)


def test_merging_shards_equals_one_pass(xp):
    q, k, v = oracle.qkv(0, 1, 12, 12)
    mask = am.causal() & am.same_document([-1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1])
    parts = [
        am.attention(
            *map(xp.asarray, (q, k[:, :, keys], v[:, :, keys])),
            mask.at(q_positions=range(12), kv_positions=keys),
            return_lse=True,
        )
        for keys in ([0, 1, 2, 9, 10, 11], [3, 4, 5, 6], [7, 8])
    ]
    merged = am.merge_attention(*zip(*parts, strict=True))
    for ours, expected in zip(merged, oracle.attention(q, k, v, mask.dense(12)), strict=True):
        np.testing.assert_allclose(xp.read(ours), expected, atol=1e-6)


def test_merging_ignores_what_an_empty_part_holds(xp):
    outputs, lses = xp.asarray([[[np.nan]], [[3.0]]]), xp.asarray([[-np.inf], [0.5]])
    assert [xp.read(x).item() for x in am.merge_attention(outputs, lses)] == [3, 0.5]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
@pytest.mark.only("numpy", "torch", "cupy")
def test_any_memory_layout(xp, order):
    def laid_out(x):
        stored, back = xp.asarray(x.transpose(order).copy()), np.argsort(order).tolist()
        return stored.permute(back) if xp.library == "torch" else stored.transpose(back)

    q, k, v = oracle.qkv(0, 2, 256, 256, kv_heads=4, width=64)
    scores = q @ k.mT / 8
    for mask in (am.causal(), am.sliding_window(99) & am.key_padding(lengths=[250, 200])):
        visible = mask.dense(256)
        got = xp.read(am.attention(*map(laid_out, (q, k, v)), mask))
        np.testing.assert_allclose(got, oracle.attention(q, k, v, visible)[0], atol=1e-5)
        got = xp.read(am.masked_softmax(laid_out(scores), mask))
        assert abs(got - oracle.softmax(scores, visible)[0]).max() < 1e-6
        got = xp.read(am.apply_mask(laid_out(scores), mask))
        assert np.array_equal(got, np.where(visible, scores, -np.inf))


@pytest.mark.parametrize("scale", [0.0, 1e-50, -0.5])
def test_a_scale_that_is_not_positive(xp, scale):
    q, k, v = oracle.qkv(0, 1, 64, 64)
    got = am.attention(*map(xp.asarray, (q, k, v)), am.causal(), scale=scale)
    expected = oracle.attention(q, k, v, np.tri(64, dtype=bool), scale)[0]
    np.testing.assert_allclose(xp.read(got), expected, atol=1e-5)


@pytest.mark.parametrize("size", [64, 300])
def test_an_infinite_score_shows_in_half_precision(xp, size):
    q, k, v = np.ones((3, 1, 1, size, 8))
    q[..., 40, 0] = np.inf
    output = xp.read(am.attention(*(xp.asarray(x, "bfloat16") for x in (q, k, v)), am.causal()))
    assert (np.isnan(output) == (np.arange(size) == 40)[:, None]).all()


def test_many_scattered_ranges(xp):
    flags = np.arange(1500) % [[170], [230]] == 0
    mask = am.band(20, 20) | am.global_tokens(flags)
    gaps = abs(np.arange(1500) - np.arange(1500)[:, None])
    visible = (gaps <= 20) | flags[:, None, :, None] | flags[:, None, None, :]
    q, k, v = oracle.qkv(0, 2, 1500, 1500, heads=2, kv_heads=1)
    got = xp.read(am.attention(*map(xp.asarray, (q, k, v)), mask))
    np.testing.assert_allclose(got, oracle.attention(q, k, v, visible)[0], atol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_merging_keeps_a_faint_part(xp, order):
    parts = [xp.asarray([[1e8]]), xp.asarray([[1.0]])], [xp.asarray([0.0]), xp.asarray([18.0])]
    output, _ = am.merge_attention(parts[0][::order], parts[1][::order])
    np.testing.assert_allclose(xp.read(output), [[1 + 1e8 * math.exp(-18)]], rtol=1e-5)
