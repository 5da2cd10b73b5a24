"""Random formulas, placements, sizes and batches: everything agrees with the plain loop."""

import random

import numpy as np
import pytest

import attnmask as am
import oracle


def seeds(xp, planning="usual"):
    count = 8 if xp.library == "jax" else 40  # JAX compiles each formula
    return range(count) if planning == "usual" else range(100, 100 + count)


def drawn(xp, seed):
    """Every other mask takes its data as arrays of the backend."""
    return oracle.draw(seed, array=xp.asarray) if seed % 2 else oracle.draw(seed)


def as_batch(array, like):
    return np.broadcast_to(array, (*like.shape[:-2], *array.shape[-2:]))


@pytest.mark.parametrize("name", oracle.NAMES)
def test_each_pattern(xp, name):
    for seed in range(2 if xp.library == "jax" else 6):
        patterns = oracle.Patterns(random.Random(seed), 12, [None, 2][seed % 2], xp.asarray)
        mask, cells = oracle.placed(getattr(patterns, name)(), patterns)
        got = xp.read(mask.dense(*cells.shape[-2:], like=xp.asarray([0])))
        assert got.dtype == bool
        assert got.ndim == (2 if mask.batch is None else 4)
        np.testing.assert_array_equal(as_batch(got, cells), cells, err_msg=repr(mask))


def test_cells_and_apply(xp, planning):
    for seed in seeds(xp, planning):
        mask, cells = drawn(xp, seed)
        values = np.random.default_rng(seed).standard_normal((len(cells), 3, *cells.shape[-2:]))
        scores, expected = xp.asarray(values), np.where(cells, np.float32(values), -np.inf)
        dense = xp.read(mask.dense(*cells.shape[-2:], like=scores))
        np.testing.assert_array_equal(as_batch(dense, cells), cells, err_msg=repr(mask))
        np.testing.assert_array_equal(xp.read(am.apply_mask(scores, mask)), expected)
        if xp.mutable:
            bias = xp.read(mask.additive(*cells.shape[-2:], like=scores))
            np.testing.assert_array_equal(as_batch(bias, cells), np.where(cells, 0, -np.inf))
            assert am.apply_mask(scores, mask, out=scores) is scores
            np.testing.assert_array_equal(xp.read(scores), expected)


def test_tiles_are_never_wrong(xp):
    from backends import to_numpy

    decided = 0
    for seed in seeds(xp):
        mask, cells = drawn(xp, seed)
        size = [1, 4, 16, 200][seed % 4]
        tiles = as_batch(to_numpy(mask.tiles(*cells.shape[-2:], size=size)), cells)
        assert tiles.dtype == np.int8
        assert tiles.shape[-2:] == tuple(-(-n // size) for n in cells.shape[-2:])
        states = tiles.repeat(size, -2).repeat(size, -1)[..., : cells.shape[-2], : cells.shape[-1]]
        assert cells[states == 2].all(), mask
        assert not cells[states == 0].any(), mask
        decided += (states != 1).mean()
    assert decided > 0.3 * len(seeds(xp))


def test_softmax(xp, planning):
    for seed in seeds(xp, planning):
        mask, cells = drawn(xp, seed)
        values = 5 * np.random.default_rng(seed).standard_normal((len(cells), 3, *cells.shape[-2:]))
        spoiled = np.where(cells, values, [np.nan, np.inf][seed % 2])
        weights = xp.read(am.masked_softmax(xp.asarray(spoiled), mask))
        np.testing.assert_allclose(weights, oracle.softmax(values, cells)[0], atol=2e-6)
        assert not weights[~as_batch(cells, weights)].any()


def test_attention(xp, planning):
    for seed in seeds(xp, planning):
        mask, cells = drawn(xp, seed)
        q, k, v = oracle.qkv(seed, len(cells), *cells.shape[-2:], v_width=[8, 5, 11][seed % 3])
        expected = oracle.attention(q, k, v, cells)
        if seed % 4 == 0:
            unseen, idle = ~cells.any(-2)[..., None], ~cells.any(-1)[..., None]
            q, k, v = (
                np.where(idle, np.nan, q),
                np.where(unseen, np.inf, k),
                np.where(unseen, np.nan, v),
            )
        results = am.attention(*map(xp.asarray, (q, k, v)), mask, return_lse=True)
        for got, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(xp.read(got), wanted, atol=1e-5, err_msg=repr(mask))
