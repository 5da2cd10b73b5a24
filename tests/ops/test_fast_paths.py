"""The CPU shortcuts really run, equal the portable form, and do only the work that they must."""

import multiprocessing
import operator
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import attnmask as am
import oracle
from attnmask._backends import portable
from attnmask._backends.on_numpy.threads import thread_count
from attnmask._layout.cache import BUDGET, CACHE
from attnmask._layout.diagonals import clipped, diagonal_stencil
from attnmask._layout.plan import plans
from attnmask._layout.strokes import FILL, strokes
from attnmask._masks.mask import place

IDS = np.sort(np.random.default_rng(0).integers(-1, 9, (2, 1100)))
MASKS = [
    am.causal(),
    am.band(100, 37),
    am.sliding_window(90, sinks=4),
    am.causal() & am.same_document(IDS),
    am.prefix_lm([40, 700]) & am.key_padding(IDS >= 0),
]


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_shortcuts_equal_the_portable_form(xp, mask, monkeypatch):
    if xp.name == "torch-cuda":
        pytest.skip("these are the CPU's shortcuts")
    q, k, v = map(xp.asarray, oracle.qkv(0, 2, 1100, 1100, heads=2, kv_heads=1))
    scores, grid = q @ k.mT, place(mask, 1100)
    with np.errstate(all="ignore"):
        masked, weights = (
            portable.apply(scores, grid, -np.inf, None),
            portable.softmax(scores, grid, None),
        )
        output, _ = portable.attention(q, k, v, grid, 8**-0.5)
    for name in ("build", "apply", "softmax", "attention"):
        monkeypatch.delattr(portable, name)
    np.testing.assert_array_equal(xp.read(am.apply_mask(scores, mask)), xp.read(masked))
    np.testing.assert_allclose(
        xp.read(am.masked_softmax(scores, mask)), xp.read(weights), atol=1e-6
    )
    np.testing.assert_allclose(xp.read(am.attention(q, k, v, mask)), xp.read(output), atol=1e-5)
    assert (xp.read(mask.dense(1100, like=q)) == np.isfinite(xp.read(masked))).all()
    np.testing.assert_array_equal(xp.read(am.apply_mask(scores, mask, out=scores)), xp.read(masked))


@pytest.mark.only("numpy", "torch")
def test_diagonal_masks_at_awkward_sizes(xp):
    rng = np.random.default_rng(0)
    for _ in range(60):
        rows, columns, offset, back, ahead = rng.integers(0, [900, 900, 300, 700, 300]) + 1
        back = rng.choice([back, 10**6])
        if rng.random() < 0.3:
            columns, offset, back, ahead = rows, 0, 10**6, 0
        gaps = np.arange(columns) - np.arange(rows)[:, None] - offset
        values = rng.standard_normal((rng.choice([1, 5]), rows, columns), dtype=np.float32)
        expected = np.where((-back <= gaps) & (gaps <= ahead), values, -np.inf)
        mask, scores = am.band(back, ahead).at(offset=offset), xp.asarray(values)
        assert np.array_equal(xp.read(am.apply_mask(scores, mask)), expected)
        assert np.array_equal(xp.read(am.apply_mask(scores, mask, out=scores)), expected)


def test_strokes_cover_exactly_the_hidden_cells():
    for rows, columns, low, span in np.random.default_rng(0).integers(1, 50, (3000, 4)).tolist():
        area = clipped(rows, columns, low - 30, low - 31 + span**2 // 20 + 1)
        hidden = np.zeros(rows * columns, dtype=bool)
        for action, offset, shape, strides, stencil in strokes(area, (12, 4), False):
            view = np.ndarray(shape, bool, hidden, offset, strides)
            view |= action == FILL or diagonal_stencil(*stencil)
        gaps = (np.arange(columns) - np.arange(rows)[:, None]).ravel()
        assert (hidden == ((gaps < area[2]) | (gaps > area[3]))).all(), area


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_plans_follow_the_visible_cells(mask):
    schedule = plans(place(mask, 1100), 64, 512)
    live = sum((b.rows.stop - b.rows.start) * b.width for plan in schedule for b in plan.bands)
    assert mask.dense(1100).sum() <= live <= mask.dense(1100).sum() + len(schedule) * 1100 * 80


def test_a_long_sparse_mask_is_planned_in_groups():
    mask, size = am.sliding_window(40, sinks=3) & am.key_padding(lengths=8990), 9000
    q, k, v = oracle.qkv(0, 1, size, size, heads=1, kv_heads=1)
    rows = np.array([0, 41, 2047, 2048, 5000, 8999])[:, None]
    keys = np.arange(size)
    visible = (keys <= rows) & ((rows - keys < 40) | (keys < 3)) & (keys < 8990)
    expected = oracle.attention(q[:, :, rows[:, 0]], k, v, visible)[0]
    np.testing.assert_allclose(am.attention(q, k, v, mask)[:, :, rows[:, 0]], expected, atol=1e-5)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("width", [1, 64])
def test_sparse_attention_holds_no_square(xp, width):
    x, mask = xp.asarray(np.ones((1, 8000, width))), am.same_document(np.arange(8000) // 100)
    tracemalloc.start()  # sees stencils and biases, which are NumPy's for torch too
    am.attention(x, x, x, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < BUDGET + 8000**2 // 8  # stencils may fill the cache; a bool square is 64 MB


def test_apply_needs_little_beyond_its_output():
    scores = np.zeros((3000, 3000), np.float32)
    tracemalloc.start()
    am.apply_causal_mask(scores, out=scores)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 3000


def test_the_cache_is_bounded():
    for size in range(100, 256):
        for offset in range(4):
            am.build_causal_mask(size, offset=offset)
    assert BUDGET // 2 < CACHE.bytes <= BUDGET


@pytest.mark.needs("torch")
@pytest.mark.parametrize("valid", [IDS >= 0, IDS[0] % 3 > 0], ids=["batched", "shared"])
@pytest.mark.parametrize(("back", "ahead", "offset"), [(2000, 0, 0), (90, 7, 300), (0, 2000, 500)])
def test_torch_cuts_a_padded_band_itself(monkeypatch, valid, back, ahead, offset):
    import torch

    monkeypatch.delattr("attnmask._backends.on_torch.cpu.building.draw")
    mask = (am.band(back, ahead) & am.key_padding(valid)).at(offset=offset)
    gap = np.arange(1100) - np.arange(offset, offset + 600)[:, None]
    expected = (-back <= gap) & (gap <= ahead) & valid[..., None, None, :]
    expected = expected if valid.ndim == 2 else expected[0]
    np.testing.assert_array_equal(mask.dense(600, 1100, xp=torch).numpy(), expected, strict=True)


@pytest.mark.only("numpy", "torch")
def test_any_byte_but_0_is_true(xp):
    raw = np.arange(200, dtype=np.uint8) % 5
    expected, like = np.tri(200, dtype=bool) & (raw > 0), xp.asarray([0])
    table = am.from_dense(np.tile(raw, (200, 1)).view(bool), convention="visible")
    for part in (am.first_keys(flags=raw.view(bool)), table):
        mask = am.causal() & part
        np.testing.assert_array_equal(xp.read(mask.dense(200, like=like)), expected)
        np.testing.assert_array_equal(xp.read((~mask).dense(200, like=like)), ~expected)


def test_a_function_is_asked_every_time():
    reach = [0]
    mask = am.from_function(lambda q, k: k <= q + reach[0])
    assert mask.dense(3).sum() == 6
    reach[0] = 2
    assert mask.dense(3).sum() == 9


def test_the_users_thread_limit_holds(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert thread_count(10**9) == 1


def large_sum():
    return np.isfinite(am.apply_causal_mask(np.ones((3000, 3000), np.float32))).sum()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")  # other tests' libraries have threads
def test_threads_survive_fork():
    threads = threading.active_count()
    assert large_sum() == 3000 * 3001 // 2
    assert threading.active_count() == threads
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(large_sum).get(30) == 3000 * 3001 // 2


@pytest.mark.needs("torch")
@pytest.mark.parametrize("size", [4, 300, 4200])
def test_torch_results_are_ordinary_tensors(size):
    import torch

    scores = torch.ones(size, size)
    for result in (am.build_causal_mask(size, xp=torch), am.apply_causal_mask(scores)):
        assert result.is_contiguous()
        assert result.resize_(size + 1, size).shape == (size + 1, size)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("span", [3, 255, 256, 257, 65536, 2**30 - 1])
@pytest.mark.parametrize("shape", [(300, 13), (2, 300), (1, 1500)])
def test_narrowed_vectors_keep_their_order(xp, shape, span):
    ranks = np.random.default_rng(0).choice([0, 1, 256 % span, span - 1, span], shape) - span // 2
    data, like = am.per_token(ranks), xp.asarray([0.0])
    for compare in (operator.eq, operator.lt):
        mask = am.pattern("ranked", compare(data[am.Q], data[am.K])) | am.band(0, 0)
        expected = compare(ranks[:, None, :, None], ranks[:, None, None]) | np.eye(
            shape[1], dtype=bool
        )
        assert np.array_equal(xp.read(mask.dense(shape[1], like=like)), expected)
        bias = xp.read(mask.additive(shape[1], like=like, fill=-3))
        assert np.array_equal(bias, np.where(expected, 0, -3))


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("fill", [-np.inf, -0.0, 0.0, -3.0])
def test_many_short_rows_are_masked_to_the_bit(xp, dtype, fill):
    rng = np.random.default_rng(0)
    valid, values = (
        rng.random((700, 11)) < 0.8,
        rng.choice([np.nan, np.inf, -0.0, 1.5], (700, 4, 11, 11)),
    )
    mask, scores = am.causal() & am.key_padding(valid), xp.asarray(values, dtype)
    visible = np.tri(11, dtype=bool) & valid[:, None, None]
    for got, expected in [
        (mask.additive(11, like=scores, fill=fill), np.where(visible, 0, fill)),
        (am.apply_mask(scores, mask, fill=fill), np.where(visible, values, fill)),
        (am.apply_mask(scores, mask, fill=fill, out=scores), np.where(visible, values, fill)),
    ]:
        assert got.dtype == scores.dtype
        np.testing.assert_array_equal(np.float64(xp.read(got)), expected)
        assert (np.signbit(np.float64(xp.read(got))) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("size", [20, 1500])
def test_a_union_of_bands(size):
    gaps = np.arange(size) - np.arange(size)[:, None]
    scores = np.zeros((3, size, size), np.float32)
    got = am.apply_mask(scores, am.band(2, 0) | am.band(0, 5), fill=1)
    assert (got == ((gaps < -2) | (gaps > 5))).all()


@pytest.mark.only("torch")
@pytest.mark.parametrize(("parts", "level"), [(2, 1e4), (3, 0)])
def test_torch_merges_in_pairs(xp, monkeypatch, parts, level):
    if xp.name == "torch-cuda":
        pytest.skip("this is the CPU's shortcut")
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((parts, 2, 5, 4)), level + 3 * rng.standard_normal((parts, 2, 5))]
    inputs = [xp.asarray(x).requires_grad_() for x in inputs]

    def run(merge):
        output, lse = merge(*map(list, inputs))
        return output, lse, *xp.module.autograd.grad(output.sin().sum() + lse.sum(), inputs)

    expected = run(portable.merge)
    monkeypatch.delattr(portable, "merge")
    for got, wanted in zip(run(am.merge_attention), expected, strict=True):
        np.testing.assert_allclose(xp.read(got), xp.read(wanted), rtol=1e-6, atol=1e-5)
