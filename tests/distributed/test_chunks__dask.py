"""Dask arrays stay lazy and chunked, and every chunk is masked at its global position."""

import random

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest

import attnmask as am
import oracle
from attnmask._backends import on_numpy


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(x, seed):
    rng = random.Random(seed)
    return da.from_array(x, chunks=[-(-n // rng.choice([1, 2, 3])) for n in x.shape])


@pytest.mark.parametrize("seed", range(40))
def test_random_masks_and_chunks(seed):
    mask, cells = oracle.draw(seed)
    values = np.random.default_rng(seed).standard_normal((len(cells), 2, *cells.shape[-2:]))
    scores = chunked(np.where(cells, values, np.nan), seed)
    masked, weights = am.apply_mask(scores, mask), am.masked_softmax(scores, mask)
    assert masked.chunks == weights.chunks == scores.chunks
    np.testing.assert_array_equal(masked.compute(), np.where(cells, values, -np.inf))
    np.testing.assert_allclose(weights.compute(), oracle.softmax(values, cells)[0], atol=1e-12)

    qkv = oracle.qkv(seed, len(cells), *cells.shape[-2:], v_width=5)
    q, k, v = (chunked(x, seed + i) for i, x in enumerate(qkv))
    results = am.attention(q, k, v, mask, return_lse=True)
    assert results[0].chunks[:3] == results[1].chunks == q.chunks[:3]
    for got, wanted in zip(dask.compute(*results), oracle.attention(*qkv, cells), strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_left_padding_counts_from_the_last_key_of_all():
    mask = am.key_padding(lengths=[1, 5], side="left")
    got = am.apply_mask(da.ones((2, 1, 6), chunks=(1, 1, 2)), mask, fill=0).compute()
    assert got[:, 0].tolist() == [[0, 0, 0, 0, 0, 1], [0, 1, 1, 1, 1, 1]]


def test_nothing_is_computed_until_asked_and_then_only_that_chunk(monkeypatch):
    seen, apply = [], on_numpy.apply
    monkeypatch.setattr(on_numpy, "apply", lambda x, *rest: seen.append(x.shape) or apply(x, *rest))
    masked = am.apply_causal_mask(da.ones((10**5, 10**5), chunks=1000), fill=0)
    am.merge_attention([masked[:9, :9]] * 2, [masked[:9, 0]] * 2)
    assert not seen
    np.testing.assert_array_equal(masked.blocks[70, 70].compute(), np.tri(1000))
    assert seen == [(1000, 1000)]


def test_built_masks_are_lazy_and_chunked():
    like = da.ones(1)
    with dask.config.set({"array.chunk-size": "1MiB"}):
        visible = am.build_causal_mask(20_000, like=like)
        bias = am.causal().additive(20_000, like=like)
    assert min(*visible.numblocks, *bias.numblocks) > 1
    np.testing.assert_array_equal(visible[-3:, -3:].compute(), np.tri(3, dtype=bool))
    np.testing.assert_array_equal(bias[-3:, -3:].compute(), np.where(np.tri(3), 0, -np.inf))
    batched = am.key_padding([[1, 0], [0, 1]]).dense(1, 2, xp=da).compute()
    assert batched.tolist() == [[[[True, False]]], [[[False, True]]]]


def test_graphs_pickle_and_masks_do_not_share_keys():
    scores = da.ones((4, 4), chunks=2)
    a, b = (
        am.apply_mask(scores, am.same_document(x), fill=0) for x in ([0, 0, 1, 1], [0, 1, 1, 1])
    )
    assert dask.compute(*cloudpickle.loads(cloudpickle.dumps((a.sum(), b.sum())))) == (8, 10)


def test_empty_chunks_and_merging():
    qkv = oracle.qkv(0, 1, 6, 6)
    q, k, v = (da.from_array(x, chunks=(1, 2, (2, 0, 4), 8)) for x in qkv)
    halves = [
        am.attention(
            q,
            k[:, :, half],
            v[:, :, half],
            am.causal().at(q_positions=np.arange(6), kv_positions=np.arange(6)[half]),
            return_lse=True,
        )
        for half in (slice(0, 3), slice(3, 6))
    ]
    merged, _ = am.merge_attention(*zip(*halves, strict=True))
    wanted, _ = oracle.attention(*qkv, np.tri(6, dtype=bool))
    np.testing.assert_allclose(merged.compute(), wanted, atol=1e-5)
    weights = am.masked_softmax(da.zeros((2, 2), chunks=((1, 0, 1), 1)), am.causal())
    assert weights.compute().tolist() == [[1, 0], [0.5, 0.5]]


def test_what_cannot_be_served_is_refused():
    scores = da.ones((4, 4), chunks=2)
    with pytest.raises(TypeError, match="lazy, so out="):
        am.apply_causal_mask(scores, out=scores)
    with pytest.raises(TypeError, match="plain NumPy"):
        am.apply_causal_mask(da.ma.masked_less(scores, 0))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        am.apply_causal_mask(scores[scores[:, 0] > 0])
