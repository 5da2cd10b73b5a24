"""Small random models of the real architectures."""

import pytest
import torch
import transformers as tf

import attnmask as am

T, VOCAB = 24, 100
SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
HEADS = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2}
T5 = {"vocab_size": VOCAB, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
CAUSAL = {
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=VOCAB, n_embd=32, n_layer=2, n_head=4)
    ),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**HEADS)),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)),
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**SMALL, state_size=4)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**HEADS)),
}


@pytest.fixture
def ids():
    torch.manual_seed(0)
    return torch.randint(VOCAB, (2, T))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CAUSAL)
def test_causal_architectures_pass(name, dtype, training, ids):
    report = am.assert_causal(CAUSAL[name]().to(dtype).train(training), ids)
    assert report.coverage == 1 and report.passes <= T + 16


def test_a_weak_leak_in_mixtral_is_told_from_its_rounding(ids):
    model = CAUSAL["mixtral"]().eval()

    def leaky(ids):
        logits = model(ids).logits
        logits[:, 4] += 1e-6 * logits[:, 5]
        return logits

    assert am.check_causal(leaky, ids).leaks == [(4, 5)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bert_is_flagged_at_its_first_attention(ids, dtype):
    model = tf.BertForMaskedLM(tf.BertConfig(**SMALL, num_attention_heads=4)).to(dtype).eval()
    report = am.check_causal(model, ids)
    assert report.module == "bert.encoder.layer.0.attention.self"
    assert "no mask" in report.cause


def test_either_half_of_an_encoder_decoder(ids):
    model, source = CAUSAL["t5"]().eval(), torch.randint(VOCAB, (2, 7))
    options = {"input_name": "decoder_input_ids", "kwargs": {"input_ids": source}}
    assert am.check_causal(model, ids, **options).ok
    assert am.check_causal(model.encoder, ids).module == "block.0.layer.0.SelfAttention"


def test_embeddings_as_input(ids):
    assert am.check_causal(CAUSAL["llama"]().eval(), torch.randn(2, T, 32)).ok


def test_padding_and_packing(ids):
    model, valid = CAUSAL["llama"]().eval(), torch.arange(T) >= torch.tensor([[0], [5]])
    padded = am.causal() & am.key_padding(valid)
    assert am.check_mask(model, ids, padded, kwargs={"attention_mask": valid}).ok
    assert "padding" in am.check_mask(model, ids, padded).cause
    report = am.check_mask(model, ids, am.causal() & am.same_document(lengths=[10, 14]))
    assert "across documents" in report.cause and report.module == "model.layers.0.self_attn"


def test_a_sliding_window(ids):
    model = tf.MistralForCausalLM(tf.MistralConfig(**HEADS, sliding_window=4)).eval()
    assert am.check_mask(model, ids, am.sliding_window(4), layers=2).ok
    assert not am.check_mask(model, ids, am.sliding_window(3), layers=2).ok


def test_experts_with_a_capacity_leak(ids):
    sizes = {
        f"{half}_{name}": 2
        for half in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    config = tf.NllbMoeConfig(
        vocab_size=VOCAB,
        d_model=32,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_experts=4,
        decoder_sparse_step=1,
        encoder_sparse_step=0,
        moe_eval_capacity_token_fraction=0.25,
        **sizes,
    )
    report = am.check_causal(tf.NllbMoeForConditionalGeneration(config).eval(), ids)
    assert report.verdict == "leak" and ".ffn" in report.module


@pytest.mark.parametrize("filled", [False, True])
def test_a_cache_among_the_arguments_does_not_grow(ids, filled):
    model = CAUSAL["llama"]().eval()
    cache = tf.DynamicCache(config=model.config)
    if filled:
        model(ids, cache=cache)
    assert am.check_causal(model, ids, kwargs={"cache": cache}).ok
    assert am.check_causal(lambda ids: model(ids, cache=cache), ids).ok
    assert cache.get_seq_length() == T * filled


def test_padded_queries_of_a_tokenizers_mask_are_not_judged(ids):
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**HEADS, attn_implementation="eager")).eval()
    kwargs = {"attention_mask": (torch.arange(T) >= torch.tensor([[0], [5]])).long()}
    assert am.check_causal(model, ids, kwargs=kwargs).ok
    bert = tf.BertModel(tf.BertConfig(**SMALL, num_attention_heads=4)).eval()
    assert am.check_causal(bert, ids, kwargs=kwargs).verdict == "leak"


def test_the_decoders_input_given_twice(ids):
    with pytest.raises(ValueError, match="x goes to the decoder"):
        am.check_causal(CAUSAL["t5"](), ids, kwargs={"decoder_input_ids": ids})
