"""Bad input raises before anything is written, and the message names the cause."""

import math

import numpy as np
import pytest

import attnmask as am


@pytest.mark.parametrize(
    ("size", "error", "words"),
    [
        (-1, ValueError, "T must be at least 0"),
        (4.0, TypeError, "T must be an integer"),
        (True, TypeError, "T must be an integer"),
        (np.True_, TypeError, "T must be an integer"),
        ("4", TypeError, "T must be an integer"),
    ],
)
def test_length(size, error, words):
    with pytest.raises(error, match=words):
        am.build_causal_mask(size)


def test_where_to_build():
    with pytest.raises(ValueError, match="NumPy has no device 'cuda'"):
        am.build_causal_mask(2, device="cuda")
    with pytest.raises(TypeError, match="like must be an array"):
        am.build_causal_mask(2, like=[1])
    with pytest.raises(TypeError, match="xp must be an array library"):
        am.build_causal_mask(2, xp="torch")


@pytest.mark.parametrize(
    ("shape", "options", "error", "words"),
    [
        ((4,), {}, ValueError, "queries, keys"),
        ((2, 4), {}, ValueError, 'offset="end".*offset=0'),
        ((4, 2), {"offset": "end"}, ValueError, "at least as many keys"),
        ((2, 4), {"offset": "start"}, ValueError, "offset must be"),
        ((2, 4), {"offset": -1}, ValueError, "offset must be at least 0"),
        ((2, 4), {"offset": 1.0}, TypeError, "offset must hold integers"),
        ((2, 4), {"offset": True}, TypeError, "offset must hold integers"),
        ((2, 4), {"offset": [0, 1]}, ValueError, "at least 3 axes"),
        ((3, 2, 4), {"offset": [0, 1]}, ValueError, "batch of 2 but axis 0"),
        ((2, 2), {"fill": math.nan}, ValueError, "fill is NaN"),
        ((2, 2), {"fill": "-inf"}, TypeError, "fill must be a real number"),
    ],
)
def test_apply(xp, shape, options, error, words):
    scores = xp.asarray(np.ones(shape))
    with pytest.raises(error, match=words):
        am.apply_causal_mask(scores, out=scores if xp.mutable else None, **options)
    assert (xp.read(scores) == 1).all()


@pytest.mark.parametrize("dtype", ["bool", "complex64"])
def test_scores_must_be_real(xp, dtype):
    with pytest.raises(TypeError, match="real numbers"):
        am.apply_causal_mask(xp.asarray(np.ones((2, 2), dtype), dtype))


def test_arrays_that_cannot_be_served():
    with pytest.raises(TypeError, match="MaskedArray"):
        am.apply_causal_mask(np.ma.ones((2, 2)))
    with pytest.raises(TypeError, match="got dict"):
        am.apply_causal_mask({})


@pytest.mark.parametrize("operation", [am.apply_mask, am.masked_softmax])
def test_out(xp, operation):
    scores = xp.asarray(np.ones((2, 2)))
    foreign = [[0.0] * 2] * 2 if xp.name == "numpy" else np.ones((2, 2), np.float32)
    for out, error, words in [
        (xp.asarray(np.ones((1, 2, 2))), ValueError, "shape of scores"),
        (xp.asarray([[1, 1], [1, 1]]), TypeError, "result's dtype"),
        (foreign, TypeError, "one backend"),
    ]:
        with pytest.raises(error, match=words):
            operation(scores, am.causal(), out=out)


@pytest.mark.only("numpy", "torch", "cupy")
def test_overlapping_out(xp):
    base = xp.asarray(np.ones((4, 6)))
    square = base[:3, :3]
    for out in (base[1:, :3], square.mT):
        with pytest.raises(ValueError, match="out overlaps scores"):
            am.apply_causal_mask(square, out=out)
    repeated = xp.module.broadcast_to(base[3, 3:], (3, 3))
    with pytest.raises(ValueError, match="share memory"):
        am.apply_causal_mask(repeated, out=repeated)
    assert (xp.read(base) == 1).all()
    am.apply_causal_mask(base[:3, ::2], out=base[:3, 1::2])  # interleaved, but disjoint
    assert xp.read(base)[0].tolist() == [1, 1, 1, -math.inf, 1, -math.inf]


@pytest.mark.only("numpy", "jax")
def test_immutable_out(xp):
    scores = xp.asarray(np.ones((2, 2)))
    if xp.name == "numpy":
        scores.flags.writeable = False
    with pytest.raises((TypeError, ValueError), match=r"read-only|immutable"):
        am.apply_causal_mask(scores, out=scores)


def test_a_raw_array_is_no_mask(xp):
    scores = xp.asarray(np.ones((1, 2, 2)))
    for call in (am.apply_mask, am.masked_softmax, lambda x, m: am.attention(x, x, x, m)):
        with pytest.raises(TypeError, match="from_dense"):
            call(scores, scores > 0)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (((2, 3, 4), (2, 3, 5), (2, 3, 4)), "same width"),
        (((2, 3, 4), (2, 3, 4), (2, 2, 4)), "same heads and tokens"),
        (((3, 3, 4), (2, 3, 4), (2, 3, 4)), "must divide"),
        (((2, 2, 3, 4), (3, 2, 3, 4), (3, 2, 3, 4)), "leading axes"),
        (((2, 3, 4), (3, 4), (3, 4)), "same number of axes"),
    ],
)
def test_attention_shapes(shapes, words):
    with pytest.raises(ValueError, match=words):
        am.attention(*map(np.ones, shapes), am.causal())


def test_a_batched_mask_needs_a_batch_axis():
    x = np.ones((2, 2, 4))
    with pytest.raises(ValueError, match="at least 4 axes"):
        am.attention(x, x, x, am.key_padding([[1, 1], [1, 0]]))


@pytest.mark.only("torch", "jax", "cupy", "strict")
def test_two_backends(xp):
    x = np.ones((1, 2, 4), np.float32)
    with pytest.raises(TypeError, match="one backend"):
        am.attention(xp.asarray(x), x, x, am.causal())
    with pytest.raises(TypeError, match="one backend"):
        am.merge_attention([xp.asarray(x), x], [x[..., 0]] * 2)


def test_merge():
    x = np.ones((2, 3, 4))
    with pytest.raises(ValueError, match="one lse for each output"):
        am.merge_attention([x, x], [x[..., 0]])
    with pytest.raises(ValueError, match=r"each lse \(2, 3\)"):
        am.merge_attention([x], [x])
