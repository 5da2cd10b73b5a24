import functools
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from export.exported import MEANS, placed, square, with_own_keys
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import attnmask as am
import oracle
from attnmask.export import to_flex, to_multihead_attention, to_sdpa, to_transformer

sdpa = F.scaled_dot_product_attention
inductor_loads = pytest.mark.filterwarnings("ignore:`torch.jit.script")  # torch's own warning


def close(got, expected):
    np.testing.assert_allclose(got.detach().numpy(), expected, atol=2e-5, rtol=1e-4)


def tensors(*args, **kwargs):
    return [torch.from_numpy(x) for x in oracle.qkv(*args, kv_heads=4, **kwargs)]


def averager(width=2):
    """Attention whose output is the mean of the visible values."""
    module = nn.MultiheadAttention(width, 2, batch_first=True)
    eye = torch.eye(width)
    module.in_proj_weight.data = torch.cat([0 * eye, 0 * eye, eye])
    module.out_proj.weight.data = eye
    return module


@pytest.mark.parametrize("name", MEANS)
def test_small_cases(name):
    mask, values, expected = MEANS[name]
    v = torch.tensor(values).float()[None, :, None].expand(1, -1, 2)
    q, k = torch.zeros(1, len(expected), 2), torch.zeros_like(v)
    close(sdpa(q, k, v, **to_sdpa(mask, q, k))[0, :, 0], expected)
    mha = averager()
    close(mha(q, k, v, **to_multihead_attention(mask, mha, q, k))[0][0, :, 0], expected)
    cells = create_mask(
        to_flex(mask, len(expected), len(values)).mask_mod, 1, 1, len(expected), len(values), "cpu"
    )
    close(sdpa(q, k, v, cells[0])[0, :, 0], expected)


def test_each_sample_gets_its_own_mask_when_batch_equals_heads():
    mask, x = am.key_padding([[1, 0], [1, 1]]), torch.tensor([1.0, 2.0])[:, None].expand(2, 2, 2)
    expected = np.broadcast_to([[[1]], [[1.5]]], (2, 2, 2))
    v = x[:, None].expand(2, 2, 2, 2)
    close(sdpa(0 * v, v, v, **to_sdpa(mask, v, v))[..., 0], expected)
    mha = averager()
    for form in (mask, am.from_dense(mask.dense(2), convention="visible")):
        close(mha(x, x, x, **to_multihead_attention(form, mha, x, x))[0], expected)


def test_sdpa_on_every_pattern():
    for mask, cells, *_ in [*square(10, 2, torch.tensor), *placed(80, 10)]:
        q, k, v = tensors(0, 2, *cells.shape[2:])
        got = sdpa(q.requires_grad_(), k, v, **to_sdpa(mask, q, k))
        close(got, oracle.attention(q.detach().numpy(), k.numpy(), v.numpy(), cells)[0])
        assert torch.autograd.grad(got.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize(
    ("mask", "q_len", "shape", "flag"),
    [
        (am.causal(), 6, None, True),
        (am.causal().at(0), 2, None, True),
        (am.causal().at("end"), 1, None, False),
        (am.causal().at("end"), 2, (2, 6), False),
        (am.sliding_window(6), 6, None, True),
        (am.sliding_window(5), 6, (6, 6), False),
        (am.causal() & am.key_padding([[1] * 6] * 2), 6, None, True),
        (am.bidirectional(), 3, None, False),
        (am.key_padding(lengths=[6, 2]), 6, (2, 1, 1, 6), False),
        ((am.causal() & am.key_padding(lengths=[6, 2])).at("end"), 1, (2, 1, 1, 6), False),
    ],
)
def test_sdpa_gets_the_smallest_form(mask, q_len, shape, flag):
    found = to_sdpa(mask, *tensors(0, 2, q_len, 6)[:2])
    assert found["is_causal"] is flag
    assert getattr(found["attn_mask"], "shape", None) == shape


@pytest.mark.parametrize("lead", [(), (3,), (2, 3, 2)])
def test_sdpa_with_other_numbers_of_axes(lead):
    q = torch.randn(*lead, 5, 4, dtype=torch.float64)
    mask = am.sliding_window(2) & am.key_padding(lengths=[5, 3] if len(lead) > 2 else 4)
    close(sdpa(q, q, q, **to_sdpa(mask, q, q)), am.masked_softmax(q @ q.mT / 2, mask) @ q)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_multihead_attention_on_every_pattern(batch_first, training):
    mha = nn.MultiheadAttention(8, 2, batch_first=batch_first).train(training)
    for mask, cells, *own in [*square(10, 2), *placed(60, 10)]:
        x = torch.randn(2, cells.shape[3], 8).transpose(0, 1 - batch_first)
        q = x if cells.shape[2] == cells.shape[3] else torch.randn(2, cells.shape[2], 8)
        q = q if q is x or batch_first else q.transpose(0, 1)
        expected = with_own_keys(cells, *own)
        if expected is None:
            with pytest.raises(ValueError, match="no key of its own"):
                to_multihead_attention(mask, mha, q, x)
            continue
        found = to_multihead_attention(mask, mha, q, x)
        with torch.set_grad_enabled(training):
            output, weights = mha(q, x, x, average_attn_weights=False, **found)
            fused = mha(q, x, x, need_weights=False, **found)[0]
        assert ((weights > 0).numpy() == expected).all(), mask
        close(fused, output.detach().numpy())
        if training:
            assert torch.autograd.grad(output.sum(), mha.in_proj_weight)[0].isfinite().all()


def test_multihead_attention_gets_the_smallest_form():
    mha, x = averager(), torch.zeros(3, 5, 2)

    def shapes(mask):
        found = to_multihead_attention(mask, mha, x, x).values()
        return [getattr(value, "shape", value) for value in found]

    assert shapes(am.causal()) == [(5, 5), None, True]
    assert shapes(am.key_padding(lengths=[5, 2, 1])) == [None, (3, 5), False]
    assert shapes(am.causal() & am.key_padding(lengths=[5, 2, 1])) == [(5, 5), (3, 5), False]
    assert shapes(am.causal() & am.key_padding(lengths=[5, 5, 5])) == [(5, 5), None, True]
    assert shapes(am.key_padding(lengths=[5, 2, 0])) == [(6, 5, 5), None, False]


def test_multihead_attention_on_an_empty_batch():
    x, ids = torch.zeros(0, 3, 2), np.zeros((0, 3), int)
    for mask, shape in ((am.key_padding(ids), (3, 3)), (am.same_document(ids), (0, 3, 3))):
        found = to_multihead_attention(am.causal() & mask, averager(), x, x)
        assert found["attn_mask"].shape == shape


@pytest.mark.parametrize("option", ["add_bias_kv", "add_zero_attn"])
def test_keys_that_the_module_appends_stay_visible(option):
    mha, x = nn.MultiheadAttention(8, 2, **{option: True}), torch.randn(4, 8)
    found = to_multihead_attention(am.causal(), mha, x, x)
    close(mha(x, x, x, need_weights=False, **found)[0], mha(x, x, x, **found)[0].detach())


@pytest.mark.parametrize("keys", [3, 5])
def test_cross_attention_refuses_an_empty_row(keys):
    x, memory, mask = torch.zeros(2, 3, 2), torch.zeros(2, keys, 2), am.key_padding(lengths=[2, 0])
    with pytest.raises(ValueError, match="query 0 of batch row 1 sees no key"):
        to_multihead_attention(mask, averager(), x, memory)
    layer = nn.TransformerDecoderLayer(2, 2, batch_first=True)
    with pytest.raises(ValueError, match="sees no key"):
        to_transformer(am.causal(), layer, x, memory, memory_mask=mask.at(0))


def hidden(cells):
    """Cells in the modules' most general form, for 2 heads and a batch of 2."""
    return torch.tensor(~np.broadcast_to(cells, (2, 2, *cells.shape[2:]))).flatten(0, 1)


@pytest.mark.parametrize("mask_check", [True, False])
def test_encoders_on_every_pattern_in_training_and_on_the_fast_path(mask_check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    stack, x = nn.TransformerEncoder(layer, 2, mask_check=mask_check), torch.randn(2, 10, 8)
    for module in (layer, stack):
        for mask, cells in square(10, 2, formulas=5):
            expected = module.train()(x, hidden(with_own_keys(cells))).detach()
            close(module(x, **to_transformer(mask, module, x)), expected)
            with torch.no_grad():
                close(module.eval()(x, **to_transformer(mask, module, x)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("lead", [(), (4,)])
def test_the_fast_path_in_other_dtypes_and_without_a_batch(dtype, lead):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    stack, x = nn.TransformerEncoder(layer, 1), torch.randn(*lead, 4, 8)
    for mask, cells in square(4, None, formulas=0):
        expected = stack.float().train()(x, torch.tensor(~with_own_keys(cells)[0, 0]))
        with torch.inference_mode():
            found = to_transformer(mask, stack.eval(), x.to(dtype))
        with torch.no_grad():
            got = stack.to(dtype)(x.to(dtype), **found)
        torch.testing.assert_close(got.float(), expected, atol=0.1, rtol=0)


@inductor_loads
def test_compiled_modules_are_unwrapped():
    mha, x = torch.compile(averager(), backend="eager"), torch.zeros(1, 3, 2)
    assert to_multihead_attention(am.causal(), mha, x, x)["is_causal"]


@pytest.mark.parametrize("training", [True, False])
def test_decoders_and_the_whole_transformer(training):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True)
    src, tgt, padding = torch.randn(2, 7, 8), torch.randn(2, 10, 8), am.key_padding(lengths=[7, 3])
    source, across = hidden(padding.dense(7)), hidden(padding.dense(10, 7))
    memory = model.encoder(src, source).detach()
    for mask, cells in square(10, 2, formulas=5):
        expected = model.train().decoder.layers[0](
            tgt, memory, hidden(with_own_keys(cells)), across
        )
        normed = model.decoder.norm(expected).detach()
        model.train(training)
        with torch.set_grad_enabled(training):
            for part, want in (
                (model.decoder.layers[0], expected.detach()),
                (model.decoder, normed),
            ):
                found = to_transformer(mask, part, tgt, memory, memory_mask=padding)
                close(part(tgt, memory, **found), want)
            found = to_transformer(mask, model, src, tgt, src_mask=padding, memory_mask=padding)
            close(model(src, tgt, **found), normed)


def test_bad_input():
    x, padding = torch.zeros(2, 3, 8), am.key_padding(lengths=[1, 2, 3])
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    for call, error, message in [
        (lambda: to_sdpa(am.causal(), x.numpy(), x), TypeError, "q must be a padded torch"),
        (lambda: to_sdpa(x, x, x), TypeError, "from_dense"),
        (lambda: to_sdpa(am.causal(), x[:, :1], x), ValueError, 'offset="end"'),
        (lambda: to_sdpa(padding, x, x), ValueError, "at least 4 axes"),
        (lambda: to_sdpa(padding, x[:, None], x[:, None]), ValueError, "batch of 3"),
        (lambda: to_multihead_attention(padding, model, x, x), TypeError, "to_transformer"),
        (lambda: to_transformer(padding, model.encoder, x), ValueError, "batch of 3"),
        (lambda: to_transformer(padding, nn.Linear(1, 1), x), TypeError, "nn.Transformer"),
        (lambda: to_transformer(padding, model.decoder, x), TypeError, "tgt, memory"),
        (lambda: to_transformer(padding, model, x, x, src_mask=padding), TypeError, "memory_mask"),
        (
            lambda: to_transformer(padding, model.encoder, x, src_mask=padding),
            TypeError,
            "takes no",
        ),
        (lambda: to_flex(am.causal(), 0), ValueError, "q_len must be at least 1"),
        (lambda: to_flex(am.from_function(lambda q, k: q - k), 4), TypeError, "one bool per cell"),
    ]:
        with pytest.raises(error, match=message):
            call()


def tiles_of(counts, indices):
    chosen = torch.arange(indices.shape[-1]) < counts[..., None]
    return torch.zeros_like(indices).scatter_add(-1, indices.long(), chosen.int()) == 1


@pytest.mark.parametrize("on_host", [True, False])
def test_flex_tables_and_mask_mod_on_every_pattern(on_host, monkeypatch):
    if not on_host:  # the torch operations that a GPU runs
        monkeypatch.setattr("attnmask._backends.on_torch.flex.is_plain_tensor", lambda x: False)
    for mask, cells, *_ in [*square(14, 2, torch.tensor), *placed(60, 14)]:
        q_len, kv_len = cells.shape[2:]
        found = to_flex(mask, q_len, kv_len, block_size=(2, 4))
        assert (
            create_mask(found.mask_mod, len(cells), 1, q_len, kv_len, "cpu").numpy() == cells
        ).all()
        mixed = tiles_of(found.kv_num_blocks, found.kv_indices)
        full = tiles_of(found.full_kv_num_blocks, found.full_kv_indices)
        assert mixed.equal(tiles_of(found.q_num_blocks, found.q_indices).mT)
        assert full.equal(tiles_of(found.full_q_num_blocks, found.full_q_indices).mT)
        mixed, full = (
            np.kron(x, np.ones((2, 4), bool))[..., :q_len, :kv_len] for x in (mixed, full)
        )
        assert ((mixed & cells | full) == cells).all() and not (mixed & full).any()


@pytest.mark.parametrize("size", [1024, 1000])
def test_flex_tables_equal_torchs_own(size):
    ids = torch.arange(size) // 300
    ours = to_flex(am.causal() & am.same_document(ids), size)
    theirs = create_block_mask(
        lambda b, h, q, k: (k <= q) & (ids[q] == ids[k]), 1, 1, size, size, "cpu"
    )
    for name in ("kv", "full_kv", "q", "full_q"):
        a, b = (
            [getattr(x, f"{name}_{part}") for part in ("num_blocks", "indices")]
            for x in (ours, theirs)
        )
        torch.testing.assert_close([a[0], a[1] * 0, tiles_of(*a)], [b[0], b[1] * 0, tiles_of(*b)])


@pytest.mark.needs("compile")
@inductor_loads
def test_compiled_flex_with_batches_ragged_lengths_and_offsets():
    torch.compiler.reset()
    attend, rng = torch.compile(flex_attention, fullgraph=True), np.random.default_rng(0)
    shapes = [(200, 300), (200, 300), (333, 470), (141, 600), (260, 777)]
    for index, (q_len, kv_len) in enumerate(shapes):
        ids = np.sort(rng.integers(-1, 2, (2, kv_len)))
        mask = am.sliding_window(300 + index) & am.same_document(ids)
        mask = (mask & am.key_padding(lengths=kv_len - index)).at(offset=[index, kv_len - q_len])
        q, k, v = tensors(index, 2, q_len, kv_len, width=16, v_width=16)
        with torch.compiler.set_stance("default" if index in (0, 2) else "fail_on_recompile"):
            got = attend(q, k, v, block_mask=to_flex(mask, q_len, kv_len))
        close(got, oracle.attention(q.numpy(), k.numpy(), v.numpy(), mask.dense(q_len, kv_len))[0])


@pytest.mark.needs("compile")
@inductor_loads
def test_compiled_flex_shares_one_rows_mask_and_one_graph():
    torch.compiler.reset()
    attend = torch.compile(flex_attention, fullgraph=True)
    q, k, v = tensors(0, 3, 400, 400, width=16, v_width=16)
    for index, ids in enumerate(
        [np.zeros(400, int), np.arange(400) // 170, np.arange(400) % 3 - 1]
    ):
        mask = am.causal() & am.same_document(ids) & am.key_padding((ids < 2).astype("?iB"[index]))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = attend(q, k, v, block_mask=to_flex(mask, 400))
        close(got, oracle.attention(q.numpy(), k.numpy(), v.numpy(), mask.dense(400))[0])


@pytest.mark.needs("compile")
@inductor_loads
@pytest.mark.parametrize("name", ["everything", "tree", "decode", "nothing"])
def test_compiled_flex_on_every_pattern(name):
    torch.compiler.reset()
    patterns = oracle.Patterns(random.Random(1), 140, 2)
    mask, q_len = ~am.bidirectional(), 140
    if name == "everything":  # a few compilations cover all patterns: each decides one row in 17
        names = [name for name in oracle.NAMES if name != "tree"]
        rows = [am.pattern("row", am.Q % len(names) == i) for i in range(len(names))]
        parts = [
            row & getattr(patterns, name)().mask for row, name in zip(rows, names, strict=True)
        ]
        mask = functools.reduce(operator.or_, parts)
    elif name == "tree":
        mask = patterns.tree().mask
    elif name == "decode":
        mask, q_len = am.sliding_window(9, sinks=2).at(offset=[3, 139]), 1
    q, k, v = tensors(0, 2, q_len, 140, width=16, v_width=16)
    blocks = to_flex(mask, q_len, 140, block_size=32)
    got = torch.compile(flex_attention, fullgraph=True)(q, k, v, block_mask=blocks)
    close(got, oracle.attention(q.numpy(), k.numpy(), v.numpy(), mask.dense(q_len, 140))[0])


MAKERS = {
    "causal": lambda valid: am.causal(),
    "end": lambda valid: am.causal().at("end"),
    "padding": lambda valid: am.key_padding(valid),
    "left": lambda valid: am.sliding_window(3) & am.key_padding(valid),
    "documents": lambda valid: am.causal() & am.same_document(valid - 1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_inside_torch_compile(name):
    torch.compiler.reset()
    mha, graphs = averager(), []

    def attend(x, valid):
        mask, heads = MAKERS[name](valid), x[:, None]
        first = sdpa(heads, heads, heads, **to_sdpa(mask, heads, heads))
        return first, mha(x, x, x, **to_multihead_attention(mask, mha, x, x))[0]

    compiled = torch.compile(attend, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for size in (5, 3, 9):
        x, valid = torch.randn(2, size, 2), (torch.arange(size) > torch.tensor([[0], [9]])).long()
        torch.testing.assert_close(compiled(x, valid), attend(x, valid))
    assert len(graphs) <= 2


def test_with_torch_export_and_a_dynamic_length():
    class Attend(nn.Module):
        def forward(self, x, ids):
            mask = am.sliding_window(3) & am.same_document(ids)
            y = sdpa(x, x, x, **to_sdpa(am.causal(), x, x))
            return sdpa(y, y, y, **to_sdpa(mask, y, y))

    def inputs(size):
        return torch.randn(2, 2, size, 4), torch.arange(size) // 3

    length = torch.export.Dim("length", max=4096)
    program = torch.export.export(Attend(), inputs(4), dynamic_shapes=({2: length}, {0: length}))
    x, ids = inputs(9)
    torch.testing.assert_close(program.module()(x, ids), Attend()(x, ids))


def test_an_empty_cross_attention_row_that_cannot_be_read():
    mha, x, memory = averager(), torch.zeros(2, 3, 2), torch.ones(2, 5, 2)

    @torch.compile(fullgraph=True, backend="eager")
    def arguments(lengths):
        return to_multihead_attention(am.key_padding(lengths=lengths), mha, x, memory)

    found = arguments(torch.tensor([2, 0]))
    close(mha(x, memory, memory, need_weights=False, **found)[0][:, 0, 0], [1, 0])
    assert mha(x, memory, memory, **found)[0][1].isnan().all()  # why self-attention needs a key


def test_from_dense_reads_torchs_masks():
    subsequent = nn.Transformer.generate_square_subsequent_mask
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        mask = am.from_dense(subsequent(4, dtype=dtype), convention="additive")
        assert mask.dense(4).equal(torch.ones(4, 4, dtype=torch.bool).tril())
    with pytest.raises(ValueError, match='convention="additive"'):
        am.from_dense(subsequent(4), convention="hidden")
    mask, x = am.causal() & am.same_document([[0, 0, 1], [0, 1, 1]]), torch.zeros(2, 3, 2)
    found = to_multihead_attention(mask, averager(), x, x)["attn_mask"]
    assert (
        am.from_dense(found, convention="hidden", heads=2).dense(3).numpy() == mask.dense(3)
    ).all()
    flex = create_mask(to_flex(mask, 3).mask_mod, 2, 4, 3, 3, "cpu")
    assert (am.from_dense(flex, convention="visible").dense(3).numpy() == mask.dense(3)).all()
