"""Masks as values: immutable, printable, picklable, and no tuples to their users."""

import copy
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attnmask as am
import oracle
from backends import to_numpy


@pytest.mark.parametrize(
    "source",
    [
        "causal() & (same_chunk(4) | ~dilated(2))",
        "causal() | first_keys([1, 2]) & (band(None, 1) & block_causal(2))",
        "(sliding_window(4, sinks=1) & same_document([7, 7, 3])).at(offset=2)",
        "(~(prefix_lm(3) | same_document(lengths=[1, 2]))).at(offset='end')",
        "key_padding(lengths=[2], side='left') & key_padding([True, False])",
        "tree([-1, 0], start=3).at(q_positions=[3], kv_positions=[0, -1])",
        "neighborhood((2, 3), (1, 3)) | block_diffusion(3, 1) | global_tokens([0, 1])",
        "from_dense([[True, False], [True, True]], convention='visible') & bidirectional()",
    ],
)
def test_repr_is_the_expression(source):
    assert repr(eval(source, vars(am).copy())) == source


def test_repr_of_long_data():
    assert repr(am.same_document(np.zeros((2, 99), np.int32))) == "same_document(<int32[2, 99]>)"


def test_pickle_and_copy():
    for seed in range(20):
        mask, cells = oracle.draw(seed, sizes=[7])
        for twin in (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
            assert twin == mask
            assert hash(twin) == hash(mask)
            assert (twin.dense(*cells.shape[-2:]) == cells).all()
    assert am.first_keys(1) != am.first_keys(2)


@pytest.mark.parametrize(
    "misuse",
    [
        bool,
        np.asarray,
        lambda m: m + m,
        lambda m: 2 * m,
        lambda m: m[0],
        lambda m: m < m,
        lambda m: 1 in m,
    ],
)
def test_no_tuple_and_no_truth_value(misuse):
    with pytest.raises(TypeError, match="a Mask"):
        misuse(am.causal())


def test_arrays_do_not_combine_with_masks():
    for operands in ((am.causal(), np.ones((2, 2), bool)), (np.ones((2, 2), bool), am.causal())):
        with pytest.raises(TypeError, match="from_dense"):
            operator.and_(*operands)


def test_immutable():
    with pytest.raises(AttributeError):
        am.causal().batch = 2


@pytest.mark.only("numpy", "torch", "cupy", "strict")
def test_later_changes_to_the_data_do_not_show(xp):
    data = xp.asarray([0, 1, 1])
    masks = [am.same_document(data), am.key_padding(data), am.first_keys(data), am.tree(data - 1)]
    masks += [am.causal().at(q_positions=data), am.same_document(lengths=data)]
    before = [to_numpy(mask.dense(3)) for mask in masks]
    data[...] = 0
    for mask, expected in zip(masks, before, strict=True):
        np.testing.assert_array_equal(to_numpy(mask.dense(3)), expected)


def test_results_follow_the_masks_data(xp):
    mask = am.causal() & am.key_padding(xp.asarray([1, 0]))
    assert xp.read(mask.dense(2)).tolist() == [[True, False], [True, False]]
    assert xp.read(mask.tiles(2, size=1)).tolist() == [[2, 0], [2, 0]]


def test_shared_between_threads():
    mask = am.causal() & am.same_document(np.arange(400) // 90)

    def agrees(offset):
        placed, q = mask.at(offset=offset), np.arange(offset, offset + 200)[:, None]
        visible = (np.arange(400) <= q) & (np.arange(400) // 90 == q // 90)
        return (np.isfinite(am.apply_mask(np.ones((2, 200, 400)), placed)) == visible).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, list(range(50)) * 2))


@pytest.mark.parametrize("grow", [operator.or_, lambda a, b: b | a])
def test_thousands_of_terms(grow):
    mask = am.band(0, 0)
    for step in range(3000):
        mask = grow(mask, am.dilated(50 + step))
    gaps = abs(np.arange(70)[:, None] - np.arange(70))
    visible = (gaps == 0) | (gaps >= 50)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(mask)).dense(70), visible)
    assert repr(mask).count("dilated") == 3000
    q, k, v = oracle.qkv(0, 1, 70, 70)
    np.testing.assert_allclose(
        am.attention(q, k, v, mask), oracle.attention(q, k, v, visible)[0], atol=1e-5
    )


def test_the_limit_on_terms():
    mask = am.causal()
    for _ in range(13):
        mask = mask | mask
    with pytest.raises(ValueError, match="at most 20000"):
        mask | mask


def test_big_endian_data(xp):
    valid, ids = np.array([1, 1, 0], ">i4"), np.array([0, 1, 1], ">i8")
    cells = (am.key_padding(valid) & am.same_document(ids)).dense(3, like=xp.asarray([0]))
    assert xp.read(cells).tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
