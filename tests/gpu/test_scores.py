"""Apply and softmax by the default GPU paths and by the hand-written kernels."""

import numpy as np
import pytest

import attnmask as am
import oracle
from attnmask._backends import kernel_inputs
from attnmask._backends.switch import VARIABLE

pytestmark = pytest.mark.only("numpy", "torch", "cupy")
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-6, "float64": 1e-12}


@pytest.fixture(
    autouse=True, params=["", pytest.param("kernels", marks=pytest.mark.needs("kernels"))]
)
def path(request, gpu_paths, monkeypatch):
    """Also proves that a kernel ran if, and only if, it was asked for."""
    launches, inputs = [], kernel_inputs.inputs
    for module in ("kernel_inputs", "on_cupy.kernels"):
        name = f"attnmask._backends.{module}.inputs"
        monkeypatch.setattr(name, lambda *x: launches.append(1) or inputs(*x))
    monkeypatch.setenv(VARIABLE, request.param)
    yield request.param
    assert bool(launches) == bool(request.param)


def check(xp, scores, mask, cells):
    values = xp.read(scores)
    tolerance = TOLERANCE[str(scores.dtype).removeprefix("torch.")]
    weights, masked = am.masked_softmax(scores, mask), am.apply_mask(scores, mask)
    assert weights.dtype == masked.dtype == scores.dtype
    np.testing.assert_allclose(xp.read(weights), oracle.softmax(values, cells)[0], atol=tolerance)
    assert not np.where(cells, 0, xp.read(weights)).any()
    np.testing.assert_array_equal(xp.read(masked), np.where(cells, values, -np.inf))
    assert am.apply_mask(scores, mask, fill=1, out=scores) is scores
    np.testing.assert_array_equal(xp.read(scores), np.where(cells, values, 1))
    assert am.masked_softmax(scores, mask, out=scores) is scores
    np.testing.assert_array_equal(xp.read(scores), xp.read(weights))


def spoiled(cells, shape):
    values = 3 * np.random.default_rng(0).standard_normal(shape)
    return np.where(cells, values, np.resize([np.nan, np.inf], shape))


def test_random_formulas(xp):
    for seed in range(10):
        mask, cells = oracle.draw(seed, (2, 7, 24, 70), xp.asarray if seed % 2 else lambda x: x)
        check(xp, xp.asarray(spoiled(cells, (len(cells), 2, *cells.shape[2:]))), mask, cells)


@pytest.mark.parametrize("kind", ["window", "documents"])
def test_hidden_mixed_and_visible_tiles(xp, kind):
    q, k = np.arange(780, 850)[:, None], np.arange(1100)
    mask, cells = am.sliding_window(591), (k <= q) & (q - k < 591)
    if kind == "documents":
        ids = np.stack([k >= 256, k >= 800]).astype(int)
        mask = am.causal() & am.same_document(xp.asarray(ids))
        cells = (k <= q) & (ids[:, q] == ids[:, None])
    shape = (len(cells) if cells.ndim == 3 else 1, 70, 1100)
    check(xp, xp.asarray(spoiled(cells, shape)), mask.at(780), cells)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dtypes_and_strides(xp, dtype, path):
    cells = np.tri(9, dtype=bool)
    if (xp.name, dtype, path) == ("numpy", "bfloat16", "kernels"):
        dtype = "float16"  # the C++ compiler has no bfloat16
    scores = xp.asarray(spoiled(cells.T.repeat(2, 1), (2, 3, 2, 9, 18)), dtype)
    check(xp, scores[..., ::2].swapaxes(3, 4).swapaxes(0, 1), am.causal(), cells)
    bias = am.causal().additive(2, like=scores, fill=0.1)
    np.testing.assert_array_equal(xp.read(bias), xp.read(xp.asarray([[0, 0.1], [0, 0]], dtype)))


def test_rows_that_are_not_finite(xp):
    inf, nan = np.inf, np.nan
    scores = xp.asarray([[-inf, -inf, 0], [inf, 0, 0], [0, nan, 0], [-inf, -3e38, 0]])
    expected = [[0, 0, 0], [nan, nan, 0], [nan, nan, 0], [0, 1, 0]]
    np.testing.assert_array_equal(xp.read(am.masked_softmax(scores, am.first_keys(2))), expected)


def test_offsets_beyond_32_bits(xp, tmp_path):
    """Few cells, far apart. On the CPU they lie in a sparse file."""
    shape, steps, size = (2, 9, 9), (16, 2**28, 1), 2**31 + 256
    if xp.name in ("numpy", "torch"):
        memory = xp.module.asarray(np.memmap(tmp_path / "sparse", np.float16, "w+", shape=size))
    else:
        options = {"device": xp.device} if xp.device else {}
        memory = xp.module.empty(size, dtype=xp.dtype("float16"), **options)
    if xp.library == "torch":
        scores = memory.as_strided(shape, steps)
    else:
        scores = xp.module.lib.stride_tricks.as_strided(memory, shape, [2 * n for n in steps])
    cells = np.tri(9, dtype=bool)
    scores[...] = xp.asarray(spoiled(cells, shape), "float16")
    check(xp, scores, am.causal(), cells)


@pytest.mark.only("torch")
def test_gradients(xp):
    q, k = np.arange(520, 530)[:, None], np.arange(800)
    mask, cells = am.sliding_window(600).at(520) & am.first_keys(799), (k <= q) & (k < 799)
    mask, cells = mask & am.pattern("late", am.Q > 520), cells & (q > 520)
    values, upstream = spoiled(cells, cells.shape), spoiled(cells, cells.shape)[:, ::-1]
    upstream = np.where(cells, np.nan_to_num(upstream, nan=1, posinf=2), np.nan)
    weights, clean = oracle.softmax(values, cells)[0], np.where(cells, upstream, 0)
    scores = xp.asarray(values).requires_grad_()
    results = [
        (am.masked_softmax(scores, mask), weights * (clean - (clean * weights).sum(1)[:, None])),
        (am.apply_mask(scores, mask), clean),
        (am.apply_mask(copy := scores.clone(), mask, out=copy), clean),
    ]
    for result, expected in results:
        (grad,) = xp.module.autograd.grad(result, scores, xp.asarray(upstream))
        np.testing.assert_allclose(xp.read(grad), expected, atol=1e-5)


@pytest.mark.only("torch")
def test_autograd_notices_a_write_in_place(xp):
    saved = xp.asarray(np.ones((3, 3))).requires_grad_().exp()
    am.apply_causal_mask(alias := saved.detach(), out=alias)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
