"""Attention by the GPU paths: stacked bands, SDPA's kernels and FlexAttention."""

import tracemalloc

import numpy as np
import pytest

import attnmask as am
import oracle
from attnmask._backends import stacked
from attnmask._backends.switch import VARIABLE
from attnmask._masks.mask import place

pytestmark = [
    pytest.mark.usefixtures("gpu_paths"),
    pytest.mark.only("torch"),
    pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script"),  # all three come from Inductor
]
every_library = pytest.mark.only("numpy", "strict", "torch", "cupy")
TOLERANCE = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 1e-4, "float64": 1e-9}


def check(xp, mask, cells, dtype="float32", uses=(1, 1), attend=am.attention, **sizes):
    """Results, and on torch the gradients through the output and the lse as `uses` says.

    Unseen keys and values, idle queries and the gradients that idle rows get are not finite.
    """
    batch, tolerance = len(cells) if len(cells) > 1 else 2, TOLERANCE[dtype]
    clean = [xp.read(xp.asarray(x, dtype)) for x in oracle.qkv(0, batch, *cells.shape[2:], **sizes)]
    unseen, idle = ~cells.any(2)[..., None], ~cells.any(3)[..., None]
    places = zip(clean, (idle, unseen, unseen), (np.nan, np.inf, np.nan), strict=True)
    inputs = [xp.asarray(np.where(where, bad, x), dtype) for x, where, bad in places]
    tracked = xp.library == "torch" and any(uses)
    results = attend(*[x.requires_grad_() if tracked else x for x in inputs], mask, return_lse=True)
    assert results[0].dtype == inputs[0].dtype
    assert results[1].dtype == xp.dtype("float64" if dtype == "float64" else "float32")
    for got, wanted in zip(results, oracle.attention(*clean, cells), strict=True):
        np.testing.assert_allclose(xp.read(got), wanted, tolerance, tolerance, err_msg=repr(mask))
    if not tracked:
        return
    rng = np.random.default_rng(1)
    upstream = [rng.integers(-2, 3, x.shape) / 2 * n for x, n in zip(results, uses, strict=True)]
    given = [np.where(at, np.nan, x) for at, x in zip((idle, idle[..., 0]), upstream, strict=True)]
    loss = sum((results[i] * xp.asarray(given[i], dtype)).sum() for i in (0, 1) if uses[i])
    grads = xp.module.autograd.grad(loss, inputs)
    for got, wanted in zip(
        grads, oracle.attention_gradients(*clean, cells, *upstream), strict=True
    ):
        np.testing.assert_allclose(xp.read(got), wanted, tolerance, tolerance, err_msg=repr(mask))


def check_drawn(xp, seeds, **options):
    for seed in seeds:
        mask, cells = oracle.draw(seed, (1, 7, 24, 70), xp.asarray if seed % 2 else lambda x: x)
        uses = [(1, 1), (1, 0), (0, 1)][seed // 3 % 3]
        check(xp, mask, cells, **{"uses": uses, "v_width": [8, 5, 11][seed % 3], **options})


def packed(xp, length, array=list):
    """Causal documents of 100 tokens and a padded end, with a batch of two."""
    ids = np.stack([np.arange(length) // 100, (np.arange(length) + 30) // 100])
    ids[1, -9:] = -1
    cells = np.tri(length, dtype=bool) & (ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0)
    return am.causal() & am.same_document(array(ids.tolist())), cells[:, None]


@every_library
def test_stacked_random_formulas(xp, small_tiles):
    check_drawn(xp, range(60))


@every_library
def test_whole_random_formulas(xp):
    check_drawn(xp, range(100, 115))


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dtypes(xp, dtype):
    mask, cells = packed(xp, 900)
    assert stacked.sizes_of(place(mask, 900)).stacks
    check(xp, mask, cells, dtype, heads=2, kv_heads=1)


@pytest.mark.only("numpy")
def test_a_global_query_does_not_widen_the_other_bands(xp):
    length = 16384
    mask = am.band(64, 64) | am.global_tokens(np.arange(length) == 5000)
    x = np.ones((1, length, 4), np.float32)
    tracemalloc.start()
    output = am.attention(x, x, x, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(output, x, rtol=1e-4)
    assert peak < length**2  # a quarter of the dense scores alone


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("uses", [(1, 0), (1, 1)])
def test_flags(xp, dtype, uses, monkeypatch):
    monkeypatch.setattr(stacked, "attention", None)  # so only a flag can serve
    q, k = np.arange(37)[:, None], np.arange(50)
    cases = [
        (am.causal(), k[:37] <= q),
        (am.causal().at(0), k <= q),
        (am.bidirectional(), k + q >= 0),
        (am.sliding_window(7).at(20), (k <= 20) & (k > 13) & (q[:1] == 0)),
    ]
    for (mask, cells), width in zip(cases, (8, 256, 5, 16), strict=True):
        check(xp, mask, cells[None, None], dtype, uses, width=width, v_width=min(2 * width, 256))


def test_every_band_of_a_small_grid(xp):
    """Near misses of a flag must not be taken for one."""
    for q_len, kv_len, offset, back, ahead in np.ndindex(3, 3, 4, 3, 3):
        gap = np.arange(kv_len + 1) - np.arange(q_len + 1)[:, None] - offset
        cells = (gap >= -back) & (gap <= ahead)
        check(xp, am.band(back, ahead).at(offset), cells[None, None], uses=(0, 0))


def test_autocast_scale_and_writing_to_the_result(xp):
    arrays, torch = oracle.qkv(0, 1, 9, 9), xp.module
    q, k, v = (xp.asarray(x).requires_grad_() for x in arrays)
    for scale in (0.3, 0.0, -1.0):
        with torch.autocast(q.device.type, torch.bfloat16):
            output = am.attention(q, k, v, am.causal(), scale=scale).mul_(1)
        expected = oracle.attention(*arrays, np.tri(9, dtype=bool), scale)[0]
        np.testing.assert_allclose(xp.read(output), expected, atol=1e-4)


def test_under_a_function_transform(xp, small_tiles):
    arrays, cells = oracle.qkv(0, 1, 20, 20), np.tri(20, dtype=bool) & ~np.tri(20, k=-3, dtype=bool)
    q, k, v = map(xp.asarray, arrays)
    grad = xp.module.func.grad(lambda k: am.attention(q, k, v, am.sliding_window(3)).sum())(k)
    expected = oracle.attention_gradients(*arrays, cells, np.ones(q.shape))[1]
    np.testing.assert_allclose(xp.read(grad), expected, atol=1e-4)


def compiled(xp, function):
    xp.module.compiler.reset()
    backend = "aot_eager" if xp.name == "torch" else "inductor"
    return xp.module.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("on_device", [False, True])
def test_compiled(xp, small_tiles, on_device):
    attend = compiled(xp, am.attention)
    for length in (120, 131):
        mask, cells = packed(xp, length, xp.asarray if on_device else list)
        check(xp, mask, cells, attend=attend)


def test_an_unused_lse_costs_a_compiled_graph_nothing(xp, monkeypatch):
    from attnmask._backends.on_torch import banded

    seen, backward = [], banded.backward
    monkeypatch.setattr(banded, "backward", lambda *x: seen.append(x[6]) or backward(*x))
    x = xp.asarray(np.ones((1, 1, 4, 8))).requires_grad_()
    compiled(xp, lambda x: am.attention(x, x, x, am.causal()))(x).sum().backward()
    assert seen == [None]


@pytest.fixture
def flex(xp, monkeypatch):
    """FlexAttention. Inductor has no CPU form with an lse, so there its reference form runs."""
    from attnmask._backends.on_torch import banded, flex_attention

    monkeypatch.setenv(VARIABLE, "flex")
    monkeypatch.setattr(banded, "forward", None)
    if xp.name == "torch":
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(flex_attention, "_compiled", lambda: compiled(xp, flex_attention.attend))


def test_flex(xp, flex):
    check(xp, *packed(xp, 300, xp.asarray), "bfloat16", v_width=24)
    check_drawn(xp, [3, 10])


def test_flex_in_a_compiled_graph(xp, flex):
    if xp.module.__version__ < "2.13":
        pytest.skip("an older Dynamo cannot trace the tiles")
    check(xp, *packed(xp, 300, xp.asarray), attend=compiled(xp, am.attention))


def test_a_misspelt_switch_is_refused(xp, monkeypatch):
    monkeypatch.setenv(VARIABLE, "kernel")
    with pytest.raises(ValueError, match=r"ATTNMASK_GPU must be .* got 'kernel'"):
        am.attention(*map(xp.asarray, oracle.qkv(0, 1, 2, 2)), am.causal())
