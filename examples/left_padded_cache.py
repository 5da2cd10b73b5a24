"""A left-padded batch, decoded with a KV cache, gives the logits of each prompt run alone.

    python examples/left_padded_cache.py [MODEL]

Needs torch and transformers, and downloads distilbert/distilgpt2 (350 MB) unless you name a model.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import attnmask as am

PROMPTS = ["Once upon a time, in a village by the sea, there", "The capital of France is", "Water"]
STEPS = 8


@torch.no_grad()
def main(name="distilbert/distilgpt2"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    valid = torch.nn.functional.pad(batch.attention_mask, (0, STEPS), value=1).bool()
    tokens, logits, cache = [batch.input_ids], [], DynamicCache(config=model.config)

    mask = am.causal() & am.key_padding(valid)  # one mask serves every step
    for _ in range(STEPS):
        arguments = am.export.to_transformers(mask, model, tokens[-1], cache=cache)
        logits.append(model(tokens[-1], cache=cache, **arguments).logits[:, -1:])
        tokens.append(logits[-1].argmax(-1))

    errors = []
    for ids, kept, got in zip(torch.cat(tokens, 1), valid, torch.cat(logits, 1), strict=True):
        alone = model(ids[None, kept]).logits[0, -STEPS - 1 : -1]
        errors.append(float((got - alone).abs().max()))
        print(f"{errors[-1]:.1e}  {tokenizer.decode(ids[kept])!r}")
    return max(errors)


if __name__ == "__main__":
    main(*sys.argv[1:])
