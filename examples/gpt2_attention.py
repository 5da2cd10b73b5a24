"""GPT-2's own queries and keys, masked by attnmask, give the model's attention weights.

    python examples/gpt2_attention.py

Needs torch and transformers, and downloads distilbert/distilgpt2 (350 MB). It also runs on JAX and
CuPy where they are installed.
"""

import importlib
import importlib.util

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import attnmask as am

MODEL = "distilbert/distilgpt2"
TEXT = "A language model must guess each word from the words before it, and never from those after."
TOLERANCE = 2e-5


@torch.no_grad()
def read_model():
    """Q, K and the model's own weights, as NumPy arrays of shape (layers, heads, tokens, ...)."""
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager").eval()
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    projections = []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, qkv: projections.append(qkv))
    weights = torch.cat(model(ids, output_attentions=True).attentions)
    q, k, _ = (
        torch.cat(projections).unflatten(-1, (3, model.config.n_head, -1)).permute(2, 0, 3, 1, 4)
    )
    return q.numpy(), k.numpy(), weights.numpy()


def attention_weights(scores, xp):
    """The same lines serve every backend."""
    masked = am.apply_causal_mask(scores)
    powers = xp.exp(masked - xp.amax(masked, axis=-1, keepdims=True))
    by_hand = powers / xp.sum(powers, axis=-1, keepdims=True)
    return {"apply_causal_mask": by_hand, "masked_softmax": am.masked_softmax(scores, am.causal())}


def backends_present():
    present = {"numpy": np, "torch": torch}
    if importlib.util.find_spec("jax"):
        present["jax"] = importlib.import_module("jax.numpy")
    if importlib.util.find_spec("cupy") and importlib.import_module("cupy").is_available():
        present["cupy"] = importlib.import_module("cupy")
    return present


def main():
    q, k, expected = read_model()
    scores = q @ k.mT / q.shape[-1] ** 0.5
    future = np.triu(np.ones(scores.shape[-2:], bool), 1)
    print("{}: {} layers, {} heads, {} tokens".format(MODEL, *scores.shape))
    errors = {}
    for name, xp in backends_present().items():
        for function, result in attention_weights(xp.asarray(scores), xp).items():
            weights = np.array(result.tolist())
            error, leaked = np.abs(weights - expected).max(), weights[..., future].max()
            print(f"{name:6}{function:19}differs by {error:.1e}; largest future weight {leaked}")
            if not error < TOLERANCE or leaked != 0:
                raise SystemExit(f"{function} on {name} does not give the model's weights")
            errors[name, function] = error
    return errors


if __name__ == "__main__":
    main()
