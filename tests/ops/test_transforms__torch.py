"""torch.compile, torch.export and torch.func see through every operation."""

import random

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import attnmask as am
import oracle


@pytest.fixture
def compile_():
    """Compiles with fullgraph; `compile_.graphs()` counts what was compiled."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def wrap(function):
        return torch.compile(function, fullgraph=True, backend=counter)

    wrap.graphs = lambda: counter.frame_count
    return wrap


def everything(x, mask):
    scores = x @ x.mT
    return am.apply_mask(scores, mask), am.masked_softmax(scores, mask), am.attention(x, x, x, mask)


def tokens(length, batch=2):
    return torch.randn(batch, 3, length, 4, generator=torch.Generator().manual_seed(length))


def test_no_graph_per_length(compile_):
    def model(x):
        scores = x @ x.mT
        built = am.build_causal_mask(x.shape[2], like=x)
        am.apply_causal_mask(scores, fill=-1e9, out=scores)
        return built, scores, *everything(x, am.sliding_window(4))

    compiled = compile_(model)
    for length in (5, 3, 9, 300, 17):
        torch.testing.assert_close(compiled(tokens(length)), model(tokens(length)))
    assert compile_.graphs() <= 2


@pytest.mark.parametrize("offset", [int, torch.tensor])
def test_no_graph_per_offset(compile_, offset):
    def step(q, k, at):
        mask = am.sliding_window(3).at(offset=at)
        return am.apply_causal_mask(q @ k.mT, offset=at), am.attention(q, k, k, mask)

    compiled, inputs = compile_(step), (tokens(1), tokens(9))
    for at in range(2, 9):
        torch.testing.assert_close(compiled(*inputs, offset(at)), step(*inputs, at))
    assert compile_.graphs() <= 2


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("data", [list, np.array, torch.tensor])
def test_a_mask_as_an_argument(compile_, data, inference):
    compiled = compile_(everything)
    for ids in ([0, 0, 1, 1, 1], [7, 3, 3, -1, 7], [2**40, 2**41, 0, 0, 0]):
        mask = am.causal() & am.same_document(data(ids))
        with torch.inference_mode(inference):
            torch.testing.assert_close(compiled(tokens(5), mask), everything(tokens(5), mask))
    assert compile_.graphs() == 1


@pytest.mark.parametrize("name", oracle.NAMES)
def test_each_pattern_as_an_argument(compile_, name):
    patterns = oracle.Patterns(random.Random(1), 6, 2)
    mask = getattr(patterns, name)().mask
    torch.testing.assert_close(compile_(everything)(tokens(6), mask), everything(tokens(6), mask))


BUILT_INSIDE = {
    "ids": lambda t: am.causal() & am.same_document(t // 2),
    "lists": lambda t: am.same_document([0, 0, 1, 1, 1]) & am.global_tokens([0, 1, 0, 0, 0]),
    "complement": lambda t: am.first_keys(t[:, 1]).complement() | ~am.causal(),
    "lengths": lambda t: am.same_document(lengths=t[:, :2]) & am.key_padding(lengths=t[:, 3]),
    "position_ids": lambda t: am.same_document(position_ids=t % 2) | am.prefix_lm(t[:, 1]),
    "valid": lambda t: am.key_padding(t > 0) & am.band(1, None) & am.neighborhood((5,), 3),
    "positions": lambda t: am.causal().at(q_positions=t, kv_positions=t - 1),
    "tree": lambda t: am.tree(t[:, :3] // 2 - 1, start=2),
    "dense": lambda t: am.from_dense(t[0, :, None] < t[1], convention="hidden"),
    "function": lambda t: am.from_function(lambda q, k: t[0][q] >= k),
}


@pytest.mark.parametrize("name", BUILT_INSIDE)
def test_a_mask_built_inside(compile_, name):
    def model(x, t):
        return everything(x, BUILT_INSIDE[name](t))

    compiled = compile_(model)
    for t in ([[0, 1, 2, 3, 4], [1, 0, 3, 2, 4]], [[1, 1, 0, 4, 4], [0, 2, 2, 2, 0]]):
        x, t = tokens(5).requires_grad_(), torch.tensor(t)
        results = [function(x, t) for function in (compiled, model)]
        torch.testing.assert_close(*results)
        grads = [torch.autograd.grad(r[1].square().sum() + r[2].sum(), x) for r in results]
        torch.testing.assert_close(*grads)
    assert compile_.graphs() == 1


def test_a_scale_that_changes(compile_):
    def model(x, scale):
        return am.attention(x, x, x, am.causal(), scale=scale)

    compiled = compile_(model)
    for scale in (0.5, 0.25, 2.0):
        torch.testing.assert_close(compiled(tokens(5), scale), model(tokens(5), scale))


def test_traced_positions_beyond_the_data_are_hidden(compile_):
    def model(x, at):
        mask = am.same_document([0, 1, 2]).complement().at(q_positions=at, kv_positions=at)
        return mask.dense(3, like=x), am.attention(x, x, x, mask)

    visible, output = compile_(model)(tokens(3), torch.tensor([0, 1, 3]))
    assert visible.int().tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert not output[:, :, 2].any()


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return am.build_causal_mask(x.shape[2], like=x), *everything(x, am.causal())

    Model()(tokens(4))  # fills the caches, which must not end up in the graph
    shapes = ({2: torch.export.Dim("length", min=2, max=4096)},)
    program = torch.export.export(Model(), (tokens(4),), dynamic_shapes=shapes, strict=strict)
    results = program.module()(tokens(6))
    assert results[0].sum() == 21
    torch.testing.assert_close(results, Model()(tokens(6)))


@pytest.mark.parametrize("length", [5, 200])
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's own, in forward mode
def test_torch_func(length):
    mask, x = am.causal() & am.same_document(lengths=[2, length - 2]), tokens(length)
    torch.testing.assert_close(torch.func.vmap(everything, (0, None))(x, mask), everything(x, mask))

    def loss(x):
        return sum(result.exp().clamp(max=9).square().mean() for result in everything(x, mask))

    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(leaf), leaf)
    torch.testing.assert_close(torch.func.grad(loss)(x), expected)
    torch.testing.assert_close(torch.func.jvp(loss, (x,), (x,))[1], (expected * x).sum())
    with torch.autograd.forward_ad.dual_level():
        dual = loss(torch.autograd.forward_ad.make_dual(x, x))
        torch.testing.assert_close(
            torch.autograd.forward_ad.unpack_dual(dual)[1], (expected * x).sum()
        )


def test_vmap_over_a_masks_data():
    ids, x = torch.tensor([[0, 0, 1], [0, 1, 1]]), tokens(3)
    mapped = torch.func.vmap(lambda x, ids: everything(x, am.same_document(ids)))(x, ids)
    torch.testing.assert_close(mapped, everything(x, am.same_document(ids)))
    dense = torch.func.vmap(lambda ids: am.same_document(ids).dense(3))(ids)
    torch.testing.assert_close(dense, ids[:, :, None] == ids[:, None])


def test_the_meta_device():
    x = tokens(300).to("meta")
    mask = am.causal() & am.same_document(torch.zeros(300, dtype=torch.int64, device="meta"))
    results = [*everything(x, mask), mask.dense(300), am.apply_causal_mask(x @ x.mT)]
    assert all(result.is_meta for result in results)
    with torch.device("meta"):
        assert am.build_causal_mask(3, xp=torch).is_meta
        assert all(
            result.is_cpu for result in everything(torch.ones(1, 300, 2, device="cpu"), am.causal())
        )


@pytest.mark.needs("compile")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # torch's own, on import
def test_inductor():
    def model(x, ids):
        return everything(x, am.causal() & am.same_document(ids))

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    for length in (5, 9, 200):
        x, ids = tokens(length).requires_grad_(), torch.arange(length) // 3
        results = [function(x, ids) for function in (compiled, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*[torch.autograd.grad(r[2].sum(), x) for r in results])


CHANGING = {
    "offset": lambda n: (am.causal() & am.key_padding([0] + [1] * 39)).at(offset=n),
    "counts": lambda n: am.prefix_lm(n) & am.key_padding(lengths=10 + n),
    "documents": lambda n: am.same_document(lengths=[[1] * n, [4, 9]]),
    "ids": lambda n: am.same_document([[0] * 9 + [1] * (12 + n)] * 2).at(offset=[0, 1]),
}


@pytest.mark.parametrize("name", CHANGING)
def test_no_graph_per_value_of_a_mask_argument(compile_, name):
    compiled, x = compile_(everything), tokens(20)
    for mask in map(CHANGING[name], range(2, 11)):
        torch.testing.assert_close(compiled(x, mask), everything(x, mask))
    assert compile_.graphs() <= 2


def test_one_compiled_function_takes_several_formulas(compile_):
    compiled, x = compile_(everything), tokens(20)
    for mask in (am.sliding_window(3), am.sliding_window(5), am.same_document(lengths=[4, 16])):
        torch.testing.assert_close(compiled(x, mask), everything(x, mask))


def lazy(x):
    return torch.complex(x, -x).conj().imag


def test_out_is_checked_beside_a_lazy_view():
    x = lazy(torch.ones(5, 4))
    for out in (x[1:], torch.empty(7).as_strided((4, 4), (1, 1))):
        with pytest.raises(ValueError, match="out"):
            am.apply_causal_mask(x[:4], out=out)
    assert x.eq(1).all()


@pytest.mark.parametrize("length", [8, 100, 700])
@pytest.mark.parametrize("padded", [False, True])
def test_views_that_negate_lazily(length, padded):
    mask = am.causal() & am.key_padding(lengths=[length, 3]) if padded else am.causal()
    x = tokens(length)
    scores = (x @ x.mT).requires_grad_()
    assert lazy(x).is_neg()
    torch.testing.assert_close(am.attention(*[lazy(x)] * 3, mask), am.attention(x, x, x, mask))
    for operation in (am.apply_mask, am.masked_softmax):
        expected, given, out = operation(scores, mask), scores.detach(), lazy(scores.detach())
        torch.testing.assert_close(operation(lazy(given), mask), expected)
        torch.testing.assert_close(operation(given, mask, out=out), expected)
        grads = [torch.autograd.grad(expected, scores, g, True) for g in (lazy(given), given)]
        torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    additive = lazy(mask.additive(length, like=x))
    assert am.from_dense(additive, convention="additive").dense(length).equal(additive == 0)
