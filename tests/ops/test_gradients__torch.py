"""Gradients in torch, against float64 references."""

import numpy as np
import pytest
import torch

import attnmask as am
import oracle

pytestmark = pytest.mark.only("torch")


def leaves(xp, *arrays, dtype=None):
    return [xp.asarray(x, dtype).requires_grad_() for x in arrays]


@pytest.mark.parametrize("through_lse", [False, True])
def test_attention(xp, planning, through_lse):
    for seed in range(30):
        mask, cells = oracle.draw(seed)
        q, k, v = oracle.qkv(seed, len(cells), *cells.shape[-2:], v_width=[8, 5, 11][seed % 3])
        d_output = np.random.default_rng(seed).standard_normal((*q.shape[:3], v.shape[3]))
        d_lse = d_output[..., 0] * through_lse
        expected = oracle.attention_gradients(q, k, v, cells, d_output, d_lse)
        if seed % 2:
            unseen, idle = ~cells.any(-2)[..., None], ~cells.any(-1)[..., None]
            q, k, v = (
                np.where(idle, np.nan, q),
                np.where(unseen, -np.inf, k),
                np.where(unseen, np.nan, v),
            )
        inputs = leaves(xp, q, k, v)
        results = am.attention(*inputs, mask, return_lse=True)[: 1 + through_lse]
        upstream = [xp.asarray(d_output), xp.asarray(d_lse)][: 1 + through_lse]
        for got, wanted in zip(
            torch.autograd.grad(results, inputs, upstream), expected, strict=True
        ):
            np.testing.assert_allclose(xp.read(got), wanted, atol=3e-5, err_msg=repr(mask))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("bfloat16", 0.1)])
@pytest.mark.parametrize("size", [100, 300])
def test_causal_attention_in_other_dtypes(xp, dtype, tolerance, size):
    inputs = leaves(xp, *oracle.qkv(0, 1, size, size), dtype=dtype)
    am.attention(*inputs, am.causal()).sum().backward()
    ones, visible = np.ones((1, 4, size, 8)), np.tri(size, dtype=bool)
    expected = oracle.attention_gradients(*map(xp.read, inputs), visible, ones)
    for x, wanted in zip(inputs, expected, strict=True):
        np.testing.assert_allclose(xp.read(x.grad), wanted, rtol=tolerance, atol=tolerance)


def test_apply_and_softmax(xp, planning):
    for seed in range(30):
        mask, cells = oracle.draw(seed)
        values, upstream = np.random.default_rng(seed).standard_normal((2, *cells.shape))
        (scores,), spoiled = (
            leaves(xp, np.where(cells, values, np.nan)),
            np.where(cells, upstream, np.inf),
        )
        (got,) = torch.autograd.grad(am.apply_mask(scores, mask), scores, xp.asarray(spoiled))
        np.testing.assert_array_equal(xp.read(got), np.where(cells, np.float32(upstream), 0))
        weights = oracle.softmax(values, cells)[0]
        expected = weights * (upstream - (weights * upstream).sum(-1, keepdims=True))
        for grad in map(xp.asarray, (spoiled, upstream)):
            (got,) = torch.autograd.grad(am.masked_softmax(scores, mask), scores, grad)
            np.testing.assert_allclose(xp.read(got), expected, atol=1e-6)
            assert not xp.read(got)[~cells].any()


def test_gradient_through_a_hidden_score(xp):
    (scores,) = leaves(xp, [[0.0, 0.0, 200.0]])
    am.masked_softmax(scores, am.key_padding([1, 1, 0]))[0, 0].backward()
    assert scores.grad.tolist() == [[0.25, -0.25, 0]]


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("operation", [am.apply_mask, am.masked_softmax])
def test_out_carries_gradients(xp, size, operation):
    (x,) = leaves(xp, np.random.default_rng(0).standard_normal((size, size)))
    upstream, mask = x.detach().cos(), am.causal()
    (expected,) = torch.autograd.grad(operation(x, mask), x, upstream)
    own, other = x.clone(), torch.empty_like(x)
    operation(own, mask, out=own)
    operation(x, mask, out=other)
    for result in (own, other):
        torch.testing.assert_close(torch.autograd.grad(result, x, upstream)[0], expected)
    with pytest.raises(ValueError, match="leaf tensor"):
        operation(x, mask, out=x)


@pytest.mark.parametrize("size", [4, 300])
def test_autograd_notices_a_write_in_place(xp, size):
    (x,) = leaves(xp, np.zeros((size, size)))
    saved = x.exp()
    with torch.no_grad():
        am.apply_causal_mask(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_second_derivatives(xp):
    (x,) = leaves(xp, np.random.default_rng(0).standard_normal((4, 4)), dtype="float64")
    mask = am.causal() & am.key_padding([0, 1, 1, 1])
    assert torch.autograd.gradgradcheck(lambda x: am.masked_softmax(x, mask), x)
    assert torch.autograd.gradgradcheck(lambda x: am.apply_mask(x, mask, fill=0) ** 2, x)
    assert torch.autograd.gradgradcheck(lambda x: am.attention(x, x, x, mask), x)


@pytest.mark.parametrize("size", [4, 200])
@pytest.mark.parametrize(
    "operation", [am.apply_mask, am.masked_softmax, lambda x, m: am.attention(x, x, x, m)]
)
def test_batched_gradients(xp, size, operation):
    x, upstream = leaves(
        xp, *[np.random.default_rng(0).standard_normal((*lead, size, size)) for lead in ((), (2,))]
    )
    result = operation(x, am.causal())
    (got,) = torch.autograd.grad(result, x, upstream, retain_graph=True, is_grads_batched=True)
    expected = [torch.autograd.grad(result, x, one, retain_graph=True)[0] for one in upstream]
    torch.testing.assert_close(got, torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_merging_empty_parts(xp):
    outputs, lses = leaves(xp, np.ones((2, 3, 4)), np.full((2, 3), -np.inf))
    output, lse = am.merge_attention(outputs, lses)
    grads = torch.autograd.grad([output, lse], [outputs, lses], [output + 1, torch.ones_like(lse)])
    assert not output.any()
    assert all(grad.isfinite().all() for grad in grads)


def test_training_after_inference_mode(xp):
    (x,) = leaves(xp, np.ones((13, 13)))
    with torch.inference_mode():
        am.apply_causal_mask(x)
    am.apply_causal_mask(x, fill=0).sum().backward()
    np.testing.assert_array_equal(xp.read(x.grad), np.tri(13))
