"""What can be proved with no GPU: a meta tensor has no values, so any read of one raises."""

import pytest
import torch
from gpu.operations import MASKS
from gpu.test_recorded__torch import Recorder
from torch.utils._pytree import tree_leaves

import attnmask as am
from attnmask import export

with torch.device("meta"):
    TRANSFORMER = torch.nn.Transformer(8, 2, 1, 1, 8, batch_first=True)


def assert_stays(call):
    """`call(tokens)` gives meta tensors alone, with as many kernels at any length."""
    launches = []
    for length in (4096, 32768):
        with Recorder() as recorder:
            found = call(torch.arange(length, device="meta"))
        assert all(x.is_meta for x in tree_leaves(found) if torch.is_tensor(x))
        assert recorder.on_host == []
        launches.append(len(recorder.launched))
    assert launches[1] <= launches[0]
    return recorder


@pytest.mark.parametrize("name", MASKS)
def test_torchs_exporters(name):
    def call(t):
        mask, x = MASKS[name](t), torch.empty(2, len(t), 8, device="meta")
        found = [
            export.to_sdpa(mask, x[:, None], x[:, None]),
            export.to_multihead_attention(mask, TRANSFORMER.encoder.layers[0].self_attn, x, x),
            export.to_transformer(mask, TRANSFORMER, x, x, src_mask=mask, memory_mask=mask),
            export.to_flex(mask, len(t), device="meta").as_tuple(),
        ]
        if name not in ("offset", "positions", "tree"):
            found.append(am.next_token_labels(t.expand(2, -1), mask))
        return found

    assert_stays(call)


def test_no_square_array_where_none_is_needed():
    def call(t):
        x, documents = torch.empty(2, 2, len(t), 8, device="meta"), MASKS["lengths"](t)
        return [
            export.to_sdpa(MASKS["padding"](t), x, x),
            export.to_flex(am.causal() & documents, len(t)).as_tuple(),
            export.to_varlen(am.causal() & documents, len(t)),
            am.next_token_labels(t.expand(2, -1), documents),
        ]

    assert assert_stays(call).largest <= 128 * 32768  # the size of x


def test_host_data_goes_to_the_inputs_device():
    x, mha = torch.empty(2, 4, 8, device="meta"), TRANSFORMER.encoder.layers[0].self_attn
    for mask in (am.key_padding(lengths=[4, 2]), am.causal() & am.same_document([0, 0, 1, -1])):
        found = [
            export.to_sdpa(mask, x[:, None], x[:, None]),
            export.to_multihead_attention(mask, mha, x, x),
            export.to_varlen(mask, 4, like=x),
            export.to_flex(mask, 4, device="meta").as_tuple(),
        ]
        assert all(x.is_meta for x in tree_leaves(found) if torch.is_tensor(x))
    with pytest.raises(ValueError, match="sees no key"):
        export.to_multihead_attention(am.key_padding(lengths=0), mha, x[:, :1], x)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("name", sorted(set(MASKS) - {"offset", "positions", "padding"}))
@pytest.mark.parametrize("cached", [False, True])
def test_transformers(name, cached):
    import transformers

    kinds = ["full_attention", "sliding_attention"]
    config = transformers.Gemma3TextConfig(num_hidden_layers=2, layer_types=kinds, sliding_window=9)
    with torch.device("meta"):
        model = transformers.Gemma3TextModel(config)
    caches = {length: transformers.StaticCache(config, length) for length in (4096, 32768)}
    for cache in caches.values():
        for layer in range(2):
            cache.update(*[torch.empty(2, 4, 100, 256, device="meta")] * 2, layer)

    def call(t):
        ids, cache = (t[:3], caches[len(t)]) if cached else (t, None)
        return export.to_transformers(MASKS[name](t), model, ids.expand(2, -1), cache=cache)

    assert_stays(call)
