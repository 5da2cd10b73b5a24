"""The contract of build_causal_mask and apply_causal_mask."""

import math

import numpy as np
import pytest

import attnmask as am
import oracle


def triangle(rows, columns=None, offset=0):
    columns = rows if columns is None else columns
    cells = [[j <= i + offset for j in range(columns)] for i in range(rows)]
    return np.array(cells, dtype=bool).reshape(rows, columns)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize("size", [0, 1, 4, 300])
def test_build(xp, size):
    for options in ({"like": xp.asarray([0])}, {"xp": xp.module, "device": xp.device}):
        mask = xp.read(am.build_causal_mask(size, **options))
        assert mask.dtype == bool
        np.testing.assert_array_equal(mask, triangle(size))


@pytest.mark.only("numpy", "torch", "cupy", "strict")
@pytest.mark.parametrize("size", [4, 300])
def test_a_built_mask_is_the_callers_own(xp, size):
    like = xp.asarray([0])
    am.build_causal_mask(size, like=like)[0, ...] = True
    np.testing.assert_array_equal(xp.read(am.build_causal_mask(size, like=like)), triangle(size))


def test_softmax_after_masking():
    masked = am.apply_causal_mask(np.full((4, 4), 1.0))
    weights = np.exp(masked) / np.exp(masked).sum(-1, keepdims=True)
    assert weights[0].tolist() == [1, 0, 0, 0]
    np.testing.assert_allclose(weights.sum(-1), 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (0, 3, 3), (2, 1, 3, 5, 5), (2, 397, 397)])
def test_apply_keeps_dtype_and_input(xp, dtype, shape):
    scores = xp.asarray(noise(*shape), dtype)
    before, result = xp.read(scores), am.apply_causal_mask(scores)
    assert result.dtype == scores.dtype
    np.testing.assert_array_equal(xp.read(result), np.where(triangle(shape[-1]), before, -np.inf))
    np.testing.assert_array_equal(xp.read(scores), before)


@pytest.mark.parametrize("size", [8, 400])
@pytest.mark.parametrize("fill", [-math.inf, 0.0, -0.0, 3.5])
def test_visible_bits_are_kept_and_hidden_ones_replaced(xp, size, fill):
    bits = np.random.default_rng(0).integers(0, 2**32, (size, size), dtype=np.uint32)
    bits[::2, ::3], bits[1::2, ::3] = 0xFFC01234, 0x7F800000  # a NaN with a payload, and +inf
    result = xp.read(am.apply_causal_mask(xp.asarray(bits.view(np.float32)), fill=fill))
    expected = np.where(triangle(size), bits, np.float32(fill).view(np.uint32))
    np.testing.assert_array_equal(result.view(np.uint32), expected)


@pytest.mark.parametrize("size", [6, 330])
def test_views(xp, size):
    base = xp.asarray(noise(2, 2 * size, 2 * size))
    square = xp.asarray(noise(2, size, size))
    repeated = xp.module.broadcast_to(square[0, :1, :], (3, size, size))
    for view in (square.mT, base[:, ::2, 1::2], base[:, size:, :size], repeated):
        expected = np.where(triangle(size), xp.read(view), -np.inf)
        np.testing.assert_array_equal(xp.read(am.apply_causal_mask(view)), expected)
        weights = oracle.softmax(expected, True)[0]
        np.testing.assert_allclose(
            xp.read(am.masked_softmax(view, am.causal())), weights, atol=1e-6
        )


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("size", [6, 330])
def test_in_place_touches_only_its_view(xp, size):
    for view_of in (lambda x: x.mT, lambda x: x[:, ::2, 1::2], lambda x: x[1]):
        expected, base = noise(2, size, size), xp.asarray(noise(2, size, size))
        view = view_of(base)
        assert am.apply_causal_mask(view, out=view) is view
        view_of(expected)[..., ~triangle(view.shape[-1])] = -np.inf
        np.testing.assert_array_equal(xp.read(base), expected)


@pytest.mark.only("numpy", "torch", "cupy", "strict")
@pytest.mark.parametrize("size", [1, 6, 330])
def test_out(xp, size):
    scores, out = xp.asarray(noise(size, size)), xp.asarray(np.zeros((size, size)))
    expected = np.where(triangle(size), noise(size, size), -np.inf)
    assert am.apply_causal_mask(scores, out=out) is out
    np.testing.assert_array_equal(xp.read(out), expected)
    np.testing.assert_array_equal(xp.read(scores), noise(size, size))
    am.apply_causal_mask(scores, out=scores[...])  # another object for the same view
    np.testing.assert_array_equal(xp.read(scores), expected)


def test_read_only_and_big_endian_input():
    scores = noise(300, 300).astype(">f4")
    scores.flags.writeable = False
    expected = np.where(triangle(300), scores, -np.inf)
    np.testing.assert_array_equal(am.apply_causal_mask(scores), expected)
    weights = am.masked_softmax(scores, am.causal())
    np.testing.assert_allclose(weights, oracle.softmax(expected, True)[0], atol=1e-6)


def test_integers_and_lists(xp):
    result = am.apply_causal_mask(xp.asarray([[1, 2], [3, 4]]))
    assert result.dtype == xp.module.asarray(0.0).dtype
    assert xp.read(result).tolist() == [[1, -math.inf], [3, 4]]
    assert am.apply_causal_mask([[1, 2], [3, 4]]).tolist() == [[1, -math.inf], [3, 4]]


@pytest.mark.parametrize(
    ("dtype", "fill", "lowest"),
    [
        ("float16", -1e9, -65504),
        ("bfloat16", float(np.finfo(np.float32).min), -(2 - 2**-7) * 2.0**127),
        pytest.param("float16", -(10**400), -65504, id="huge int"),
        ("float32", -1e300, float(np.finfo(np.float32).min)),
    ],
)
def test_a_finite_fill_stays_finite(xp, dtype, fill, lowest):
    scores = xp.asarray(np.ones((2, 2)), dtype)
    assert xp.read(am.apply_causal_mask(scores, fill=fill)).tolist() == [[1, lowest], [1, 1]]
    assert xp.read(am.causal().additive(2, fill=fill, like=scores)).tolist() == [
        [0, lowest],
        [0, 0],
    ]


@pytest.mark.parametrize(("rows", "columns"), [(1, 4), (3, 9), (9, 3), (300, 701), (701, 300)])
def test_offsets(xp, rows, columns):
    scores = xp.asarray(noise(2, rows, columns))
    for first in (0, 2, columns + 5):
        visible = triangle(rows, columns, first)
        for offset in (first, np.int64(first), np.array(first), xp.asarray(first)):
            built = am.build_causal_mask(rows, columns, offset=offset, like=scores)
            np.testing.assert_array_equal(xp.read(built), visible, strict=True)
            masked = xp.read(am.apply_causal_mask(scores, offset=offset))
            np.testing.assert_array_equal(masked, np.where(visible, xp.read(scores), -np.inf))


def test_one_offset_per_row_meets_axis_0(xp):
    scores = xp.asarray(np.zeros((2, 2, 1, 4)))
    seen = np.isfinite(xp.read(am.apply_causal_mask(scores, offset=xp.asarray([0, 2])))).sum(-1)
    assert seen[..., 0].tolist() == [[1, 1], [3, 3]]
    assert am.build_causal_mask(1, 4, offset=[0, 2]).shape == (2, 1, 1, 4)


def test_too_large_to_allocate(xp):
    with pytest.raises((MemoryError, RuntimeError), match=r"(?i)alloc|memory"):
        am.build_causal_mask(10**8, like=xp.asarray([0]))
