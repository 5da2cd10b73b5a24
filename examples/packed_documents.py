"""Three texts packed in one row give the logits and the loss of three separate runs.

    python examples/packed_documents.py [MODEL]

Needs torch and transformers, and downloads distilbert/distilgpt2 (350 MB) unless you name a model.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnmask as am

TEXTS = ["The tide went out at noon.", "Two plus two is four.", "She closed the door, and left."]


@torch.no_grad()
def main(name="distilbert/distilgpt2"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = [torch.tensor([ids]) for ids in AutoTokenizer.from_pretrained(name)(TEXTS).input_ids]
    ids = torch.cat(texts, dim=1)

    mask = am.causal() & am.same_document(lengths=[text.shape[1] for text in texts])
    packed = model(
        ids,
        labels=am.next_token_labels(ids, mask, shift=False),
        **am.export.to_transformers(mask, model, ids),
    )

    alone = [model(text, labels=text) for text in texts]
    logits = torch.cat([run.logits for run in alone], dim=1)
    targets = torch.tensor([text.shape[1] - 1.0 for text in texts])
    loss = torch.stack([run.loss for run in alone]) @ targets / targets.sum()
    error = float((packed.logits - logits).abs().max())
    print(f"largest difference in a logit: {error:.1e}")
    print(f"the same with no mask:         {(model(ids).logits - logits).abs().max():.1e}")
    print(f"loss: {packed.loss:.5f} packed, {loss:.5f} separately")
    return max(error, float(abs(packed.loss - loss)))


if __name__ == "__main__":
    main(*sys.argv[1:])
