"""A tree of draft tokens, verified in one pass, gives the logits of each branch run alone.

    python examples/draft_tree.py [MODEL]

Needs torch and transformers, and downloads distilbert/distilgpt2 (350 MB) unless you name a model.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnmask as am

PROMPT = "The Statue of Liberty stands in New"
DRAFT = [" York", " Jersey", " City", ",", " and", " the", "."]
PARENTS = [-1, -1, 0, 0, 2, 3, 2]


@torch.no_grad()
def main(name="distilbert/distilgpt2"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    draft = torch.tensor([[tokenizer.encode(word, add_special_tokens=False)[0] for word in DRAFT]])
    first = model(prompt, use_cache=True)

    mask = am.tree(PARENTS, start=prompt.shape[1])
    arguments = am.export.to_transformers(mask, model, draft, cache=first.cache)
    logits = model(draft, cache=first.cache, **arguments).logits[0]

    paths, accepted, wanted, errors = {-1: []}, -1, first.logits[0, -1].argmax(), []
    for node, parent in enumerate(PARENTS):
        paths[node] = [*paths[parent], node]
        alone = model(torch.cat([prompt, draft[:, paths[node]]], dim=1)).logits[0, -1]
        errors.append(float((logits[node] - alone).abs().max()))
        if parent == accepted and draft[0, node] == wanted:
            accepted, wanted = node, logits[node].argmax()
    print(f"accepted: {PROMPT}[{tokenizer.decode(draft[0, paths[accepted]])}]")
    print(f"largest difference in a logit: {max(errors):.1e}")
    return max(errors)


if __name__ == "__main__":
    main(*sys.argv[1:])
