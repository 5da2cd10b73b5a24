"""Small random models, against separate runs in which each model builds its own mask."""

import functools

import numpy as np
import pytest
import torch
import transformers
from export.exported import square, with_own_keys
from transformers import DynamicCache, StaticCache, masking_utils

import attnmask as am
from attnmask.export import to_transformers

SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "initializer_range": 0.3,
}
ROTARY = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
DECODERS = {
    "gpt2": {},
    "llama": ROTARY,
    "mistral": ROTARY | {"sliding_window": 3},
    "gemma3_text": ROTARY | MIXED,
    "llama4_text": ROTARY
    | {"attention_chunk_size": 3, "no_rope_layers": [1, 0], "intermediate_size_mlp": 16},
}
ENCODERS = {
    "bert": {"intermediate_size": 16},
    "roberta": {"intermediate_size": 16},
    "modernbert": {
        "intermediate_size": 16,
        "local_attention": 4,
        "cls_token_id": 0,
        "sep_token_id": 0,
    },
}
IDS = torch.randint(2, 32, (2, 12), generator=torch.Generator().manual_seed(0))

decoders = pytest.mark.parametrize("name", DECODERS)
implementations = pytest.mark.parametrize("implementation", ["eager", "sdpa"])


@functools.cache
def load(name, implementation="eager", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, **SMALL | (DECODERS | ENCODERS).get(name, {}) | options
    )
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    return model.eval().requires_grad_(False)


def run(model, ids, mask, cache=None):
    found = to_transformers(mask, model, ids, cache=cache)
    return model(ids, **found, **({} if cache is None else {"cache": cache})).last_hidden_state


def assert_alone(got, model, ids):
    torch.testing.assert_close(
        got, model(ids[None]).last_hidden_state[0, -len(got) :], atol=1e-4, rtol=1e-4
    )


def new_cache(kind, model):
    return StaticCache(model.config, 16) if kind == "static" else DynamicCache(config=model.config)


@implementations
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_packed_documents_match_separate_runs(name, implementation):
    model = load(name, implementation)
    documents = torch.tensor([[0] * 5 + [1] * 7, [-1, -1, 4, 4, 2, 2, 2, 2, 4, 4, 4, -1]])
    mask = am.same_document(documents) & (am.causal() if name in DECODERS else am.bidirectional())
    got = run(model, IDS, mask)
    assert got.isfinite().all()
    for row, document in [(0, 0), (0, 1), (1, 4), (1, 2)]:
        chosen = documents[row] == document
        assert_alone(got[row, chosen], model, IDS[row, chosen])


@implementations
@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
@pytest.mark.parametrize("valid", [[1] * 12, [1] * 7 + [0] * 5, [0] * 4 + [1] * 8, [1, 1, 0] * 4])
def test_padding(name, implementation, valid):
    model, valid = load(name, implementation), torch.tensor([valid, [1] * 12])
    got = run(
        model,
        IDS,
        am.key_padding(valid) & (am.causal() if name in DECODERS else am.bidirectional()),
    )
    for row, chosen in enumerate(valid.bool()):
        assert_alone(got[row, chosen], model, IDS[row, chosen])


@decoders
@implementations
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("pads", [0, 3])
def test_left_padding_with_a_cache(name, implementation, kind, pads):
    model = load(name, implementation)
    cache, valid = new_cache(kind, model), torch.arange(12) >= torch.tensor([[pads], [0]])
    steps = [
        run(model, IDS[:, a:b], am.causal() & am.key_padding(valid[:, :b]), cache)
        for a, b in [(0, 2), (2, 6), (6, 7), (7, 8), (8, 11), (11, 12)]
    ]
    for row, got in enumerate(torch.cat(steps, dim=1)):
        assert_alone(got[valid[row]], model, IDS[row, valid[row]])


@decoders
@pytest.mark.parametrize("kind", [None, "dynamic", "static"])
@pytest.mark.parametrize("parents", [[-1, 0, 0, 1, 2, 4, -1], [3, 0, -1, 5, 2, -1, 1]])
def test_each_branch_of_a_tree_matches_its_own_run(name, kind, parents):
    model, ids, mask = load(name, "sdpa"), IDS[:1], am.tree(parents, start=5)
    cache = kind and new_cache(kind, model)
    if kind:
        model(ids[:, :5], cache=cache)
    got = run(model, ids[:, 5:] if kind else ids, mask, cache)[0, -7:]
    for node in range(7):
        path = [node]
        while parents[path[0]] != -1:
            path.insert(0, parents[path[0]])
        assert_alone(got[node, None], model, ids[0, [*range(5), *[5 + i for i in path]]])


@decoders
def test_documents_continue_in_a_cache_after_a_shared_prefix(name):
    model, cache, ids = load(name), DynamicCache(), IDS[:1]
    documents = torch.tensor([0, 0, 1, 1, 2, 2, 2, 1, 2, 1, 1, 2])
    mask = am.causal() & (am.same_document(documents) | am.first_keys(2))
    got = torch.cat([run(model, ids[:, a:b], mask, cache) for a, b in [(0, 7), (7, 12)]], dim=1)
    for document in (1, 2):
        chosen = (documents == document) | (documents == 0)
        assert_alone(got[0, chosen], model, ids[0, chosen])


def test_every_pattern_decides_the_weights():
    model = load("gpt2")
    for mask, cells in square(12, 2, torch.tensor):
        found = to_transformers(mask, model, IDS)
        weights = model(IDS, **found, output_attentions=True).attentions[0]
        assert ((weights > 0).numpy() == with_own_keys(cells)).all(), mask
        fused = load("gpt2", "sdpa")
        torch.testing.assert_close(
            run(fused, IDS, mask), run(model, IDS, mask), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("name", ["gemma", "gemma2"])
def test_layers_that_claim_to_be_bidirectional_under_a_causal_builder(name):
    options = {"sliding_window": 3} if name == "gemma2" else {}
    model = load(name, **ROTARY, **options, use_bidirectional_attention=True)
    assert_alone(run(model, IDS, am.causal())[0], model, IDS[0])
    weights = model(IDS, **to_transformers(am.bidirectional(), model, IDS), output_attentions=True)
    assert (weights.attentions[-1] > 0).all()


def test_the_smallest_form():
    def form(mask, name="gpt2"):
        found = to_transformers(mask, load(name), IDS)["attention_mask"]
        return list(found) if isinstance(found, dict) else getattr(found, "shape", None)

    right, left = (am.key_padding(lengths=[12, 5], side=side) for side in ("right", "left"))
    assert form(am.causal()) is form(am.bidirectional(), "bert") is None
    assert form(am.causal() & right) == form(left, "bert") == (2, 12)
    assert form(am.causal() & left) == form(am.causal(), "bert") == (2, 1, 12, 12)
    assert form(am.causal() & left, "gemma3_text") == MIXED["layer_types"]


def test_windows_and_chunks_in_the_mask_leave_positions_alone():
    for mask in (am.sliding_window(2, sinks=1), am.same_chunk(3), am.prefix_lm(4), am.dilated(2)):
        assert (
            to_transformers(mask, load("gpt2"), IDS)["position_ids"].tolist() == [[*range(12)]] * 2
        )


@implementations
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_mask_has_the_models_dtype_and_gradients_are_finite(implementation, dtype):
    model = load.__wrapped__("llama", implementation).to(dtype).requires_grad_().train()
    mask = am.causal() & am.key_padding(lengths=[0, 5], side="left")
    assert to_transformers(mask, model, IDS)["attention_mask"].dtype == dtype
    run(model, IDS, mask).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_an_array_with_rows_for_the_new_tokens_and_given_positions():
    model, cache, ids = load("mistral"), DynamicCache(), IDS[:1, :7]
    model(ids[:, :5], cache=cache)
    rows = am.from_dense(am.tree([-1, -1], 5).dense(7)[5:], convention="visible")
    found = to_transformers(
        rows, model, ids[:, 5:], cache=cache, position_ids=[0, 1, 2, 3, 4, 5, 5]
    )
    got = model(ids[:, 5:], cache=cache, **found).last_hidden_state
    assert_alone(got[0, 1:], model, ids[0, [0, 1, 2, 3, 4, 6]])


def test_both_kinds_of_labels_give_the_loss_of_separate_runs():
    model = transformers.GPT2LMHeadModel(load("gpt2").config).eval()
    ids, mask = IDS[:1], am.causal() & am.same_document(lengths=[4, 6])
    labels = am.next_token_labels(ids, mask, shift=False)
    output = model(ids, labels=labels, **to_transformers(mask, model, ids))
    first, second = (model(part, labels=part).loss for part in (ids[:, :4], ids[:, 4:10]))
    own = torch.nn.functional.cross_entropy(output.logits[0], am.next_token_labels(ids, mask)[0])
    torch.testing.assert_close([output.loss, own], [(3 * first + 5 * second) / 8] * 2)


def test_a_tree_that_grows_in_the_cache():
    model, cache, ids = load("mistral"), DynamicCache(), IDS[:1, :8]
    mask = am.tree([-1, 0, 0, 2, 1, 3], start=2)
    run(model, ids[:, :6], mask, cache)
    assert_alone(run(model, ids[:, 6:], mask, cache)[0, 1:], model, ids[0, [0, 1, 2, 4, 5, 7]])
    with pytest.raises(ValueError, match="before its parent"):
        run(model, ids[:, :1], am.tree([1, -1, 0, 2, 1, 3, 0], start=2), cache)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_static_cache_whose_counter_cannot_be_read(name, monkeypatch):
    monkeypatch.setattr("attnmask.export._step.host_values", lambda x: None)  # as on a GPU
    model = load.__wrapped__(
        name, **({"layer_types": MIXED["layer_types"][::-1]} if name != "llama" else {})
    )
    cache, valid = new_cache("static", model), torch.arange(12) >= torch.tensor([[3], [0]])
    steps = [
        run(model, IDS[:, a:b], am.causal() & am.key_padding(valid[:, :b]), cache)
        for a, b in [(0, 2), (2, 6), (6, 7), (7, 12)]
    ]
    assert_alone(torch.cat(steps, dim=1)[0, 3:], model, IDS[0, 3:])


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text"])
def test_the_operations_that_a_gpu_runs_give_the_same(name, monkeypatch):
    def exported():
        masks = [mask for mask, _ in square(12, 2, formulas=8)]
        return [to_transformers(mask, load(name), IDS) for mask in masks]

    expected = exported()
    monkeypatch.setattr("attnmask.export._step.workplace", lambda grid, like, target: target)
    torch.testing.assert_close(exported(), expected, atol=0, rtol=0)


def test_the_text_side_of_a_multimodal_model():
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(text_config=SMALL | ROTARY | MIXED, vision_config=vision)
    model = transformers.Gemma3Model(config).eval()
    got = run(model, IDS[:1], am.causal() & am.same_document(lengths=[5, 7]))
    assert_alone(got[0, 5:], model, IDS[0, 5:])


def test_a_cache_that_lacks_what_the_mask_needs():
    model, mask = load("mistral"), am.causal() & am.key_padding([1, 1, 1, 1, 0, 0, 1])
    cache = DynamicCache(config=model.config)
    run(model, IDS[:, :6], mask, cache)
    with pytest.raises(ValueError, match="has dropped"):
        run(model, IDS[:, 6:7], mask, cache)
    cache = DynamicCache(config=model.config)
    run(load("llama"), IDS[:, :6], am.causal(), cache)
    with pytest.raises(ValueError, match="has dropped"):
        run(load("llama"), IDS[:, 6:7], am.causal(), cache)
    for mask in (am.sliding_window(2), am.causal()):
        with pytest.raises(ValueError, match="holds 8 tokens"):
            run(load("gpt2"), IDS, mask, StaticCache(load("gpt2").config, 8))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bloom", {}, "position_ids"),
        ("falcon", {"alibi": True}, "position_ids"),
        ("mamba", {}, "way of its own"),
        ("gpt_neo", {"attention_types": ((("global", "local"), 1),)}, "way of its own"),
        ("lfm2", {"num_key_value_heads": 1, "full_attn_idxs": [1]}, "other ways"),
        ("t5", {}, "encoder and a decoder"),
        ("llama", {"implementation": "flex_attention"}, "attn_implementation"),
    ],
)
def test_models_that_a_mask_cannot_steer(name, options, message):
    with pytest.raises(ValueError, match=message):
        to_transformers(am.causal(), load.__wrapped__(name, **options), IDS)


def test_bad_input():
    for mask, options, error, message in [
        (am.causal().at(3), {}, ValueError, "leave .at out"),
        (am.key_padding([1] * 13), {}, ValueError, "covers 13 tokens"),
        (am.key_padding(lengths=[1, 2, 3]), {}, ValueError, "batch of 3"),
        (am.causal(), {"cache": ()}, TypeError, "Cache"),
        (am.causal(), {"position_ids": [0, 1]}, ValueError, "whole sequence"),
    ]:
        with pytest.raises(error, match=message):
            to_transformers(mask, load("gpt2"), IDS, **options)


@implementations
def test_from_dense_reads_transformers_masks(implementation):
    valid, config = (
        torch.tensor([[0, 1, 1, 1], [1, 1, 1, 0]]),
        load("mistral", implementation).config,
    )
    theirs = masking_utils.create_sliding_window_causal_mask(
        config, torch.zeros(2, 4, 1), valid, None
    )
    mask = am.from_dense(theirs, convention="additive" if implementation == "eager" else "visible")
    assert mask.dense(4).equal((am.sliding_window(3) & am.key_padding(valid)).dense(4))


@pytest.mark.parametrize("offset", [0, 4])
def test_patterns_equal_transformers_own(offset):
    m, ids = masking_utils, torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2, 2], [0] * 4 + [1] * 5])
    valid = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 1], [1] * 8 + [0]]).bool()
    for ours, theirs in [
        (am.causal(), m.causal_mask_function),
        (am.bidirectional(), m.bidirectional_mask_function),
        (am.sliding_window(3), m.sliding_window_causal_mask_function(3)),
        (am.band(2, 2), m.sliding_window_bidirectional_mask_function(2)),
        (am.causal() & am.same_chunk(4), m.chunked_causal_mask_function(4, torch.zeros(2).long())),
        (am.key_padding(valid), m.padding_mask_function(valid)),
        (am.same_document(ids), m.packed_sequence_mask_function(ids)),
        (am.same_document(ids - 1), m.blockwise_overlay(ids - 1)),
    ]:
        cells = m.sdpa_mask(
            2, 9 - offset, 9, offset, mask_function=theirs, allow_is_causal_skip=False
        )
        assert (np.asarray(ours.at(offset).dense(9 - offset, 9)) == cells.numpy()).all(), ours
