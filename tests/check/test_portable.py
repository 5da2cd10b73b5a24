"""Models written against the array API, checked on every backend."""

import json
import random

import numpy as np
import pytest
from array_api_compat import array_namespace, device

import attnmask as am
from backends import to_numpy

T, WIDTH, VOCAB = 20, 8, 50
CAUSAL = np.tri(T, dtype=bool)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def like(x, values):
    return array_namespace(x).asarray(np.array(values), dtype=x.dtype, device=device(x))


def mixer(weights):
    """Output q is the sum over k of weights[q, k] times token k."""
    return lambda x: like(x, weights) @ x


def attention(visible, fill=-np.inf, layers=1):
    def model(x):
        lib = array_namespace(x)
        for _ in range(layers):
            scores = x @ x.mT / 3 + like(x, np.where(visible, 0, fill))
            weights = lib.exp(scores - lib.max(scores, axis=-1, keepdims=True))
            x = x + weights @ x / lib.sum(weights, axis=-1, keepdims=True)
        return x

    return model


def on_ids(xp, model):
    table = xp.asarray(normal(VOCAB, WIDTH, seed=1))

    def embedded(ids):
        assert 0 <= to_numpy(ids).min() <= to_numpy(ids).max() < VOCAB
        lib = array_namespace(ids)
        return model(
            lib.reshape(lib.take(table, lib.reshape(ids, (-1,)), axis=0), (*ids.shape, -1))
        )

    return embedded


@pytest.fixture(params=["floats", "ids"])
def check(request, xp):
    """Checks a model of floats, directly or behind an embedding."""

    def check(model, mask=None, batch=2, **options):
        x = xp.asarray(normal(batch, T, WIDTH))
        if request.param == "ids":
            model = on_ids(xp, model)
            x = xp.asarray(np.random.default_rng(0).integers(VOCAB, size=(batch, T)))
        if mask is None:
            return am.check_causal(model, x, **options)
        return am.check_mask(model, x, mask, **options)

    return check


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_causal_attention_passes_in_about_one_pass_per_token(check, fill):
    calls, model = [], attention(CAUSAL, fill, layers=2)
    report = check(lambda x: calls.append(1) or model(x))
    assert (report.ok, report.leaks, report.cause, report.coverage) == (True, [], None, 1)
    assert report.passes == len(calls) <= T + 9
    assert "labels that are not shifted" in " ".join(str(report).split())
    assert (report.expected == CAUSAL).all()
    assert (report.influence[~CAUSAL] == 0).all()
    assert np.isnan(report.influence[CAUSAL]).all()


@pytest.mark.parametrize("strength", [1, 1e-6])
@pytest.mark.parametrize("pair", [(0, 1), (3, 11), (T - 2, T - 1), (0, T - 1)])
def test_single_pair(check, pair, strength):
    weights = np.eye(T)
    weights[pair] = strength
    report = check(mixer(weights), batch=1)
    assert (report.verdict, report.leaks, report.rows) == ("leak", [pair], [(0, 0)])
    assert strength / 20 < report.strengths[0] < strength * 5
    assert report.influence[pair] == report.strengths[0]
    assert "single pair" in report.cause


def test_every_pair_is_covered():
    x = normal(1, 9, 1)
    for pair in zip(*np.triu_indices(9, 1), strict=True):
        weights = np.tri(9)
        weights[pair] = 1
        assert am.check_causal(mixer(weights), x).leaks == [pair]


chunk = np.arange(T) // 4


@pytest.mark.parametrize(
    ("visible", "cause"),
    [
        (np.ones((T, T), bool), "no mask"),
        (np.tri(T, k=1, dtype=bool), "off by one:"),
        (np.tri(T, k=3, dtype=bool), "3 tokens ahead"),
        (CAUSAL.T, "inverted"),
        (chunk[:, None] >= chunk, "inside chunks of 4"),
    ],
)
def test_cause_follows_from_the_shape(check, visible, cause):
    report = check(mixer(visible / 2))
    assert cause in report.cause
    assert report.leaks and all(q < k and visible[q, k] for q, k in report.leaks)
    assert report.strengths == sorted(report.strengths, reverse=True)
    assert report.passes <= 8
    assert report.module is None


def test_weak_leak_from_everywhere(check):
    assert check(mixer(np.eye(T) + 1e-6)).verdict == "leak"


def test_leak_between_rows(check):
    def model(x):
        lib = array_namespace(x)
        return lib.stack([x[0, ...], x[1, ...], x[2, ...], x[3, ...], x[4, ...] + x[2, ...]])

    report = check(model, batch=5)
    assert "across rows" in report.cause
    assert set(report.rows) == {(4, 2)}
    assert all(query == key for query, key in report.leaks)
    assert "of row 4 saw key" in str(report)


def large_only(x):
    lib = array_namespace(x)
    return x + lib.max(lib.where(lib.abs(x) > 500, 1.0 + 0 * x, 0 * x), axis=1, keepdims=True)


@pytest.mark.parametrize("model", [attention(CAUSAL, fill=-1e4), large_only])
def test_leak_that_only_large_values_trigger(xp, model):
    report = am.check_causal(model, xp.asarray(normal(1, T, WIDTH)))
    assert "only large values" in report.cause
    assert report.leaks and all(query < key for query, key in report.leaks)


def test_a_weak_fill_is_found_although_some_probes_only_just_beat_it():
    model = attention(CAUSAL, fill=-1e4)
    for seed in range(200):
        x = normal(1 + seed % 2, T, WIDTH, seed=seed).astype(np.float32)
        assert am.check_causal(model, x, seed=seed).verdict == "leak"


def test_leak_through_a_relu_between_neighbours():
    for key in range(1, 40):

        def model(x, key=key):
            return x + (np.arange(40) == key - 1) * np.maximum(x[:, key : key + 1], 0)

        assert am.check_causal(model, normal(1, 40)).leaks == [(key - 1, key)]


def test_zeros_do_not_silence_a_leak(xp):
    model = lambda x: x * array_namespace(x).roll(x, -1, axis=1)  # noqa: E731
    assert am.check_causal(model, xp.asarray(np.zeros((1, T, 2)))).verdict == "leak"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_precisions(xp, dtype):
    x = xp.asarray(normal(2, T, WIDTH), dtype)
    assert am.check_causal(attention(CAUSAL), x).ok  # large values overflow float16
    assert am.check_causal(attention(np.tri(T, k=1, dtype=bool)), x).verdict == "leak"


def fft_convolution(x):
    lib = array_namespace(x)
    kernel = lib.fft.rfft(like(x, normal(T, WIDTH)), n=2 * T, axis=0)
    return lib.fft.irfft(lib.fft.rfft(x, n=2 * T, axis=1) * kernel, n=2 * T, axis=1)[:, :T, :]


def test_rounding_of_an_fft_is_no_leak_and_hides_none(xp):
    x, weights = xp.asarray(normal(2, T, WIDTH)), np.zeros((T, T))
    report = am.check_causal(lambda x: fft_convolution(x) * x, x)
    assert report.ok and "float64" in report.notes[0]
    weights[4, 5] = 1e-6
    assert am.check_causal(lambda x: fft_convolution(x) + mixer(weights)(x), x).leaks == [(4, 5)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_values_that_drown_even_float64_are_no_leak(xp, dtype):
    def gated(x):
        return array_namespace(x).tanh(fft_convolution(fft_convolution(fft_convolution(x) * x) * x))

    assert am.check_causal(gated, xp.asarray(normal(2, T, WIDTH) / 4, dtype)).ok


def test_a_private_coin_is_not_accused(xp):
    x = xp.asarray(normal(1, 8, 2))
    for seed in range(25):
        coins = iter(np.random.default_rng(seed).integers(1, 3, 999).tolist())
        report = am.check_causal(lambda x, coins=coins: x * next(coins), x)
        assert report.verdict == "inconclusive"


@pytest.mark.only("numpy", "jax")
def test_an_fft_that_cannot_be_widened_is_not_accused(xp):
    report = am.check_causal(on_ids(xp, fft_convolution), xp.asarray(np.arange(T)[None]))
    assert report.verdict == "inconclusive" and "float64" in report.cause


def numpy_experts(seed, dtype, leak=0.0, layers=2, width=32, experts=8):
    rng = np.random.default_rng(seed)
    table, router, weights = (
        (rng.normal(size=shape) / scale).astype(dtype)
        for shape, scale in [
            ((VOCAB, width), 1),
            ((width, experts), 1),
            ((experts, width, width), 5),
        ]
    )

    def model(ids):
        x = table[ids]
        for _ in range(layers):
            x = x + x.cumsum(1) / np.arange(1, ids.shape[1] + 1, dtype=dtype)[:, None]
            route, update = (x @ router).argmax(-1), np.zeros_like(x)
            for expert, weight in enumerate(weights):
                update[route == expert] = np.tanh(x[route == expert] @ weight)
            x = x + update
        x[:, 3] += leak * table[ids[:, 9]]
        return x

    return model


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_experts_in_numpy(seed, dtype):
    ids = np.random.default_rng(seed).integers(VOCAB, size=(1 + seed % 2, T))
    assert am.check_causal(numpy_experts(seed, dtype), ids).ok
    assert am.check_causal(numpy_experts(seed, dtype, leak=1e-4), ids).leaks == [(3, 9)]


documents = np.repeat([0, 1, 2], [5, 8, 7])
PACKED = CAUSAL & (documents[:, None] == documents)
WINDOW = CAUSAL & ~np.tri(T, k=-3, dtype=bool)


def test_documents(check):
    mask = am.causal() & am.same_document(documents)
    report = check(attention(PACKED, layers=2), mask)
    assert report.ok and report.coverage == 1 and (report.expected == PACKED).all()
    report = check(mixer(CAUSAL), mask)
    assert "across documents" in report.cause
    assert all(documents[key] < documents[query] for query, key in report.leaks)
    assert "no mask" in check(mixer(np.ones((T, T))), mask).cause


def test_a_model_built_on_this_library(check):
    mask = am.causal() & am.same_document(documents)

    def model(x, mask=mask):
        heads = x[:, None, ...]
        return am.attention(heads, heads, heads, mask)[:, 0, ...]

    assert check(model, mask).ok
    assert "across documents" in check(lambda x: model(x, am.causal()), mask).cause


def test_a_window_reaches_further_with_depth(check):
    model, mask = attention(WINDOW, layers=3), am.sliding_window(3)
    report = check(model, mask, layers=3)
    assert report.ok and (report.expected == CAUSAL & ~np.tri(T, k=-7, dtype=bool)).all()
    report = check(mixer(np.linalg.matrix_power(WINDOW, 3)), mask, layers=2)
    assert "further back" in report.cause
    assert {query - key for query, key in report.leaks} <= {5, 6}
    with pytest.raises(ValueError, match="layers is required"):
        check(model, mask)


def test_padded_queries_may_depend_on_anything(check):
    valid = np.arange(T) >= np.array([[0], [6]])
    valid[0, 15:] = False
    mask = am.causal() & am.key_padding(valid)
    visible = (CAUSAL & valid[:, None]) | ~valid[:, :, None]
    assert check(attention(visible, layers=2), mask).ok
    report = check(attention(CAUSAL), mask)
    assert "padding is visible" in report.cause
    assert all(key < 6 <= query for query, key in report.leaks)
    assert set(report.rows) == {(1, 1)}


@pytest.mark.parametrize(
    ("mask", "layers"),
    [
        (am.prefix_lm(3), None),
        (am.tree([-1, 0, 0, 1, 2], start=2), None),
        (am.block_causal(3), None),
        (am.same_document(lengths=[3, 4]), None),
        (am.causal() & am.dilated(2), None),
        (am.first_keys(2), None),
        (am.band(1, 2), 1),
    ],
    ids=repr,
)
def test_any_mask_passes_itself_and_fails_with_any_further_cell(mask, layers):
    x, allowed = normal(1, 7, 2), mask.dense(7) | np.eye(7, dtype=bool)
    assert am.check_mask(mixer(allowed), x, mask, layers).ok
    for pair in np.argwhere(~allowed).tolist():
        weights = allowed.copy()
        weights[tuple(pair)] = True
        assert am.check_mask(mixer(weights), x, mask, layers).leaks == [tuple(pair)]


def test_keep_leaves_alone_the_ids_that_a_model_makes_its_mask_from():
    ids = np.array([[0, 0, 3, 1, 2, 4]])
    mask = am.causal() & am.key_padding(ids != 0)
    model = lambda ids: np.where(ids != 0, ids + 1, 0).cumsum(1)  # noqa: E731
    assert "keep=" in am.check_mask(model, ids, mask).cause
    assert am.check_mask(model, ids, mask, keep=[0]).ok


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x * np.nan, "NaN"),
        (lambda x: x * like(x, np.where(np.arange(T) == 2, np.nan, 1)[:, None]), "query 2"),
        (lambda x: x * 0, "ignore"),
        (lambda x: x + like(x, np.random.default_rng().normal(size=x.shape)), "different outputs"),
        (lambda x: x + like(x, 1e-6 * normal(*x.shape, seed=None)), "different outputs"),
    ],
)
def test_learning_nothing_is_not_ok(check, model, reason):
    report = check(model)
    assert (report.ok, report.verdict, report.leaks) == (False, "inconclusive", [])
    assert reason in report.cause


def test_a_model_that_carries_its_state_over_is_not_accused():
    total = np.zeros(WIDTH)

    def model(x):
        total[:] += x[0, -1]
        return x + total

    assert am.check_causal(model, normal(1, T, WIDTH)).verdict == "inconclusive"


def test_a_first_call_that_differs_is_forgiven():
    calls = []
    assert am.check_causal(lambda x: calls.append(1) or x + (len(calls) == 1), normal(1, T)).ok


def test_global_generators_are_rewound_for_every_pass_and_at_the_end():
    np.random.seed(1), random.seed(1)
    expected = np.random.rand(), random.random()
    np.random.seed(1), random.seed(1)
    model = lambda x: x.cumsum(1) * np.random.rand(*x.shape) + random.random()  # noqa: E731
    assert am.check_causal(model, normal(2, T)).ok
    assert (np.random.rand(), random.random()) == expected


def test_short_inputs(xp):
    for batch in (1, 2):
        assert am.check_causal(abs, xp.asarray(normal(batch, 1, 3))).verdict == "inconclusive"
        x = xp.asarray(normal(batch, 2, 3))
        assert am.check_causal(mixer(np.tri(2)), x).ok
        assert am.check_causal(mixer(np.tri(2, k=-1)), x).ok
        assert am.check_causal(mixer(np.ones((2, 2))), x).leaks == [(0, 1)]
    assert am.check_mask(abs, x, am.bidirectional()).ok  # the rows are still kept apart
    assert am.check_mask(abs, x[:1, ...], am.bidirectional()).verdict == "inconclusive"


def test_long_inputs_spend_a_budget():
    x = normal(1, 20_000)
    report = am.check_causal(lambda x: x.cumsum(1), x, budget=50)
    assert report.ok and report.passes <= 50 and 0.95 < report.coverage < 1
    assert "budget=" in report.notes[0]

    def inside_chunks(x):
        return x + np.repeat(x.reshape(1, -1, 16).mean(-1), 16, 1) * (np.arange(20_000) < 15_000)

    report = am.check_causal(inside_chunks, x, budget=50)
    assert report.leaks and all(query // 16 == key // 16 for query, key in report.leaks)


def test_coverage_counts_the_pairs_that_would_be_found():
    x, found = normal(1, 14, 1), 0
    for pair in zip(*np.triu_indices(14, 1), strict=True):
        weights = np.eye(14)
        weights[pair] = 1
        found += not am.check_causal(mixer(weights), x, budget=6).ok
    assert 0 < found < 91
    assert am.check_causal(abs, x, budget=6).coverage == pytest.approx(found / 91)


@pytest.mark.parametrize("visible", [CAUSAL, np.tri(T, k=2, dtype=bool)])
def test_exhaustive_maps_every_pair(visible):
    report = am.check_causal(mixer(visible), normal(2, T, WIDTH), exhaustive=True)
    assert ((report.influence > 0) == visible).all() and not np.isnan(report.influence).any()
    assert sorted(report.leaks) == [tuple(pair) for pair in np.argwhere(visible & ~CAUSAL)]


def test_values_that_the_model_rejects_are_avoided():
    def bounded(x):
        if x.min() < 0 or x.max() > 1:
            raise ValueError("out of range")
        return x.cumsum(1)

    x = np.random.default_rng(0).random((1, T))
    assert am.check_causal(bounded, x).ok
    assert am.check_causal(lambda x: np.tri(T) @ np.log(x)[..., None], x).ok
    assert am.check_causal(lambda x: bounded(x[:, ::-1])[:, ::-1], x).verdict == "leak"


@pytest.mark.parametrize(
    "x", [np.zeros((1, T), int), np.eye(2, T, dtype=bool), np.eye(2, T, dtype="u1")]
)
def test_plain_integers(x):
    assert am.check_causal(lambda x: x.cumsum(1), x).ok
    assert am.check_causal(lambda x: np.roll(x, -1, 1), x).verdict == "leak"


def test_vocab_size_opens_up_ids_that_the_input_lacks():
    model = lambda ids: ids + (ids >= 90).any(1, keepdims=True)  # noqa: E731
    assert am.check_causal(model, np.arange(T)[None], vocab_size=100).verdict == "leak"


def test_constant_logits_do_not_hide_a_leak(xp):
    banned, weights = np.where(np.arange(WIDTH) < 2, [[-np.inf, -1e9] * 4], 0), np.eye(T)
    model, x = lambda x: mixer(weights)(x) + like(x, banned), xp.asarray(normal(1, T, WIDTH))
    assert am.check_causal(model, x).ok
    weights[2, 3] = 1e-5
    assert am.check_causal(model, x).leaks == [(2, 3)]


def test_models_that_write_into_their_input_or_reuse_their_output():
    x, buffer = normal(1, T), np.empty((1, T))
    assert am.check_causal(lambda x: np.cumsum(x, 1, out=x), x).ok
    assert not am.check_causal(lambda x: np.add(x, x.sum(), out=buffer), x).ok
    assert am.check_causal(lambda x: np.add(x, 1, out=buffer), x).ok
    assert (x == normal(1, T)).all()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((T, 3, 2), {"time_axis": 0}),
        ((2, 3, T), {"time_axis": -1}),
        ((T, 3), {"time_axis": 0, "batched": False}),
        ((T,), {"time_axis": 0, "batched": False}),
    ],
)
def test_other_axes(xp, shape, options):
    x, axis = xp.asarray(normal(*shape)), options["time_axis"]
    lib = array_namespace(x)
    assert am.check_causal(lambda x: lib.cumulative_sum(x, axis=axis), x, **options).ok
    report = am.check_causal(lambda x: lib.roll(x, -1, axis=axis), x, **options)
    assert (T - 2, T - 1) in report.leaks


def test_an_unbatched_time_axis_is_never_guessed():
    with pytest.raises(TypeError, match="needs time_axis="):
        am.check_causal(lambda x: x[::-1], normal(T, 3), batched=False)


def test_outputs_and_arguments():
    x = normal(2, T, T)

    def model(scale, *, tokens, shift):
        pooled, clean = tokens.mean(1), scale * tokens.cumsum(1) + shift
        return {"loss": clean.sum(), "pooled": pooled, "states": (None, clean, clean[:, ::-1])}

    options = {"args": [2], "kwargs": {"shift": 1}, "input_name": "tokens"}
    assert am.check_causal(model, x, **options).verdict == "leak"  # the last of the states
    assert am.check_causal(model, x, output=lambda out: out["states"][1], **options).ok
    assert not am.check_causal(model, x, output="pooled", **options).ok
    assert not am.check_causal(model, x, output=lambda out: out["states"][2], **options).ok
    assert am.check_causal(lambda x: x.cumsum(1).mT, x[..., :3], output_time_axis=2).ok


def test_assertions_and_the_report_as_a_value():
    x = normal(1, T, 2)
    assert am.assert_mask(abs, x, am.causal()).ok
    with pytest.raises(AssertionError, match=f"query {T - 2} saw key {T - 1}"):
        am.assert_causal(mixer(np.tri(T, k=1)), x)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        am.assert_mask(np.zeros_like, x, am.causal())
    report = am.check_causal(mixer(np.tri(T, k=1)), x)
    assert json.loads(json.dumps(report.to_dict()))["leaks"] == [list(p) for p in report.leaks]
    with pytest.raises(TypeError, match=r"report\.ok"):
        bool(report)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: am.check_causal("gpt2", x), TypeError, "callable"),
        (lambda x: am.check_causal(abs, {"input_ids": x}), TypeError, "kwargs="),
        (lambda x: am.check_causal(abs, x[0]), ValueError, r"x\[None\]"),
        (lambda x: am.check_causal(abs, x[:, :0]), ValueError, "non-empty"),
        (lambda x: am.check_causal(abs, x * np.nan), ValueError, "finite"),
        (lambda x: am.check_causal(np.sum, x), ValueError, "one entry per token"),
        (lambda x: am.check_causal(abs, x, attention_mask=x), TypeError, "kwargs="),
        (lambda x: am.check_causal(abs, x, budget=0), ValueError, "budget"),
        (lambda x: am.check_causal(abs, x, args=x), TypeError, "args"),
        (lambda x: am.check_causal(abs, x, args=am.causal()), TypeError, "args must be a tuple"),
        (lambda x: am.check_causal(abs, x, input_name=0), TypeError, "input_name must be a string"),
        (lambda x: am.check_causal(abs, x, keep=[None, 3]), TypeError, "keep must hold token ids"),
        (lambda x: am.check_causal(abs, x > 0, keep=[0, 1]), ValueError, "keep holds every id"),
        (lambda x: am.check_causal(lambda x: {"a": x}, x, output="b"), ValueError, r"under \['a'"),
        (lambda x: am.check_causal(lambda x: [x], x, output=1), ValueError, "output=1 is not in"),
        (lambda x: am.check_causal(lambda x: 1 / 0, x), ZeroDivisionError, "zero"),
        (lambda x: am.check_mask(abs, x, CAUSAL), TypeError, "from_dense"),
        (lambda x: am.check_mask(abs, x, am.causal(), 0), ValueError, "layers"),
        (lambda x: am.check_mask(abs, x, am.prefix_lm([1, 2, 3])), ValueError, "3 batch rows"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(2, T))


def test_every_output_with_an_entry_per_token_is_watched(xp):
    x = xp.asarray(normal(2, WIDTH, WIDTH))  # so that a final state and scores fit by chance
    lib = array_namespace(x)

    def model(x):
        return lib.cumulative_sum(x, axis=1), x.mT @ x, x @ x.mT, lib.sum(x, axis=1)

    report = am.check_causal(model, x)
    assert report.ok and "watched the result's [0];" in report.notes[0]
    value_head = lambda x: lib.roll(x[..., 0], -1, axis=1)  # noqa: E731
    assert "off by one" in am.check_causal(lambda x: (*model(x), value_head(x)), x).cause


def test_a_second_output_of_a_model_that_takes_one_length_only():
    x = normal(2, T, WIDTH)
    assert am.check_causal(lambda x: (CAUSAL @ x, x), x).ok
    assert am.check_causal(lambda x: (CAUSAL @ x, CAUSAL.T @ x), x).verdict == "leak"
    assert am.check_causal(lambda x: {"first": CAUSAL.T @ x, "logits": x}, x).ok


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_dropout_from_a_generator_of_the_models_own(make):
    rng = make(0)
    assert am.check_causal(lambda x: x.cumsum(1) * rng.random(), normal(2, T)).ok
    assert am.check_causal(lambda x: x[:, ::-1] * rng.random(), normal(2, T)).verdict == "leak"
    assert rng.random() == make(0).random()


def test_arrays_of_a_plain_object_and_of_arguments_are_put_back():
    class Layer:
        def __init__(self):
            self.mean, self.key, self.out, self.calls = np.zeros(T), np.ones(1), np.zeros((2, T)), 0

        def __call__(self, x, carry, cache):
            self.mean += x.mean(0)
            self.key, self.calls = self.key + 1, self.calls + 1
            carry += x[:, -1:]
            cache["seen"].append(x)
            return np.multiply(x.cumsum(1), self.key * len(cache["seen"]), out=self.out)

    layer, carry, cache = Layer(), np.zeros((2, 1)), {"seen": []}
    report = am.check_causal(layer, normal(2, T), args=[carry], kwargs={"cache": cache})
    assert report.ok and report.passes == layer.calls
    assert (layer.key, layer.mean.any(), carry.any(), cache) == (1, False, False, {"seen": []})


def test_kept_tokens_do_not_count_as_covered():
    report = am.check_causal(lambda ids: ids.cumsum(1), np.array([[1, 2, 3, 0]]), keep=[0])
    assert report.ok and report.coverage == 0.5 and "keep=" in report.notes[0]


@pytest.mark.parametrize(
    ("model", "mask", "cause"),
    [
        (attention(am.prefix_lm(6).dense(T)), am.causal(), "prefix"),
        (attention(am.prefix_lm(6).dense(T)), am.prefix_lm(5), "prefix"),
        (attention(~CAUSAL, fill=-1e9), am.causal(), "inverted"),
        (attention(WINDOW), am.sliding_window(3) & am.same_document(documents), "documents"),
        (mixer(np.eye(T, k=-1)), am.causal() & am.same_document(documents), "documents"),
    ],
)
def test_causes_that_resemble_others(check, model, mask, cause):
    assert cause in check(model, mask, layers=1).cause


@pytest.mark.only("jax")
def test_numpy_input_to_a_jax_model_is_widened(xp):
    model = lambda x: fft_convolution(xp.module.asarray(x))  # noqa: E731
    assert am.check_causal(model, normal(2, T, WIDTH).astype(np.float32)).ok


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.parametrize("seed", range(4))
def test_a_filter_whose_spectrum_stays_in_float32_is_no_leak(xp, seed):
    x, weights = xp.asarray(normal(1 + seed % 2, T, WIDTH, seed=seed)), np.zeros((T, T))
    fft = array_namespace(x).fft
    spectrum = fft.rfft(xp.asarray(normal(T, WIDTH, seed=9)), n=2 * T, axis=0)

    def model(x):
        return fft.irfft(fft.rfft(x, n=2 * T, axis=1) * spectrum, n=2 * T, axis=1)[:, :T, :]

    assert am.check_causal(model, x).ok
    weights[4, 5] = 1e-5
    assert am.check_causal(lambda x: model(x) + mixer(weights)(x), x).leaks == [(4, 5)]


@pytest.mark.parametrize("bounded", [False, True])
def test_a_leak_as_faint_as_such_a_filter_is_found(xp, bounded):
    x = xp.asarray(normal(2, 64, WIDTH))
    squash = array_namespace(x).tanh if bounded else abs
    assert am.check_causal(lambda x: mixer(np.eye(64) + 1e-6 / 64)(squash(x)), x).verdict == "leak"
