"""What a leak check costs: forward passes, and the time spent outside them.

The torch cases need transformers, and one downloads distilbert/distilgpt2. A case that cannot run
is reported as a miss, with the reason.
"""

import math
import statistics
import time
from functools import cache, partial

import numpy as np

import attnmask as am
from benchmarks.harness import Measurement, finish

REPEATS = 3
SIZES = {"vocab_size": 8000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 512, "num_key_value_heads": 4}
TINY = {**SIZES, "vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2}


def attention(backend):
    xp, visible = backend.module, backend.asarray(np.tri(128), "bool")

    def model(x):
        for _ in range(4):
            scores = xp.where(visible, x @ x.mT / 16, -np.inf)
            weights = xp.exp(scores - scores.max(-1, keepdims=True))
            x = x + xp.tanh(weights @ x / weights.sum(-1, keepdims=True))
        return finish(x, backend) or x

    return model, backend.asarray(np.random.default_rng(0).normal(size=(2, 128, 64)))


def language_model(kind, source, length, backend):
    """`source` is a name to download, or the sizes of a random model."""
    import transformers

    transformers.logging.set_verbosity_error()
    backend.module.manual_seed(0)
    kind = getattr(transformers, kind)
    pretrained = isinstance(source, str)
    network = kind.from_pretrained(source) if pretrained else kind(kind.config_class(**source))
    ids = backend.module.randint(100, (2, length), device=backend.device)
    network.eval().to(ids.device)
    return lambda x: finish(result := network(x), backend) or result, ids


# Name, verdict, and a function of the backend that makes the model and its input.
PORTABLE = [("attention, 4 x 64", "ok", attention)]
TORCH = [
    (name, verdict, partial(language_model, *arguments))
    for name, verdict, *arguments in [
        ("distilgpt2", "ok", "GPT2LMHeadModel", "distilbert/distilgpt2", 16),
        ("GPT-2, 4 x 256", "ok", "GPT2LMHeadModel", SIZES, 64),
        ("GPT-2, 2 x 32", "ok", "GPT2LMHeadModel", TINY, 64),
        ("Mixtral, 4 x 256", "ok", "MixtralForCausalLM", WIDE, 32),
        ("BERT, 4 x 256", "leak", "BertForMaskedLM", WIDE, 64),
    ]
]


def timed_check(model, x):
    """One check: its report, and its seconds inside and outside the model's own calls."""
    inside = []

    def timed(x):
        start = time.perf_counter()
        result = model(x)
        inside.append(time.perf_counter() - start)
        return result

    start = time.perf_counter()
    report = am.check_causal(timed, x)
    return report, sum(inside), time.perf_counter() - start - sum(inside)


def measure(make, verdict, backend):
    try:
        model, x = make(backend)
    except (ImportError, OSError) as error:
        failure = Measurement(math.inf, 10, f"did not run: {str(error).splitlines()[0]}")
        return {"passes": failure, "overhead": failure}
    reports, inside, outside = zip(*(timed_check(model, x) for _ in range(REPEATS)), strict=True)
    report, length = reports[0], x.shape[1]
    assert report.verdict == verdict, report
    percent = 100 * statistics.median(np.divide(outside, inside))
    each, extra = (1e3 * statistics.median(times) / report.passes for times in (inside, outside))
    return {
        "passes": Measurement(report.passes, length + 12 if report.ok else 10, f"T = {length}"),
        "overhead": Measurement(percent, 10, f"{extra:.2f} ms on a pass of {each:.3g} ms"),
    }


def cases(backend):
    for name, verdict, make in TORCH if backend.library == "torch" else PORTABLE:
        figures = cache(partial(measure, make, verdict, backend))
        yield f"check {name} ({verdict}): passes", lambda of=figures: of()["passes"]
        yield f"check {name} ({verdict}): overhead in %", lambda of=figures: of()["overhead"]
