"""Prints what a check costs: forward passes, and the time spent outside them.

Run `python benchmarks/checker.py`. It needs torch and transformers, and downloads nothing.
The targets: about T passes for a clean model, a handful for a gross leak, under 10% overhead.
"""

import statistics
import time

import numpy as np
import torch
import transformers as tf

import attnmask as am

REPEATS = 3
SIZES = {"vocab_size": 8000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 512, "num_key_value_heads": 4}
TINY = {**SIZES, "vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2}


def numpy_attention(x):
    for _ in range(4):
        scores = np.where(np.tri(x.shape[1], dtype=bool), x @ x.mT / 16, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + np.tanh(weights @ x / weights.sum(-1, keepdims=True))
    return x


def cases():
    ids = torch.randint(100, (2, 64))
    yield "GPT-2, 4 x 256", tf.GPT2LMHeadModel(tf.GPT2Config(**SIZES)).eval(), ids
    yield "GPT-2, 2 x 32", tf.GPT2LMHeadModel(tf.GPT2Config(**TINY)).eval(), ids
    yield "Mixtral, 4 x 256", tf.MixtralForCausalLM(tf.MixtralConfig(**WIDE)).eval(), ids[:, :16]
    yield "BERT, 4 x 256 (leaks)", tf.BertForMaskedLM(tf.BertConfig(**WIDE)).eval(), ids
    yield "NumPy attention", numpy_attention, np.random.default_rng(0).normal(size=(2, 128, 64))


def measure(model, x):
    """One check: its report, its time, and the share of that outside the model's own calls."""
    inside = []

    def timed(x):
        start = time.perf_counter()
        result = model(x)
        inside.append(time.perf_counter() - start)
        return result

    start = time.perf_counter()
    report = am.check_causal(timed, x)
    total = time.perf_counter() - start
    return report, total, total / sum(inside) - 1


def main():
    tf.logging.set_verbosity_error()
    torch.manual_seed(0)
    print(f"{'model':24}{'T':>5}{'verdict':>9}{'passes':>8}{'seconds':>9}{'overhead':>10} per pass")
    for name, model, x in cases():
        reports, totals, shares = zip(*(measure(model, x) for _ in range(REPEATS)), strict=True)
        total, share = statistics.median(totals), statistics.median(shares)
        each = total * share / (1 + share) / reports[0].passes
        print(
            f"{name:24}{x.shape[1]:5}{reports[0].verdict:>9}{reports[0].passes:8}"
            f"{total:9.2f}{share:10.1%}{each * 1e3:6.2f} ms"
        )


if __name__ == "__main__":
    main()
