import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_quickstart():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "quickstart.py"], text=True)
    assert "[ 0.13  -inf  -inf  -inf]" in printed and "[1.   0.   0.   0.  ]" in printed
    assert printed.index("OK:") < printed.index("bidirectional()") < printed.index("LEAK:")


@pytest.mark.needs("plot")
def test_gallery_draws_the_pictures_of_the_manual(tmp_path):
    main_of("gallery")(tmp_path)
    kept = {path.name for path in (EXAMPLES.parent / "docs" / "images").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == kept - {"leak.png"}


@pytest.mark.needs("torch", "plot")
def test_the_leaky_model_has_the_better_loss_and_is_caught_at_step_0(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "leaky_training.py"))
    causal, leaky = example["main"](["--steps", "150", "--picture", str(tmp_path / "leak.png")])
    assert causal.report.ok and causal.report.coverage == 1
    assert leaky.report.verdict == "leak" and leaky.report.module == "blocks.0.attention"
    assert leaky.losses[-1] < 0.5 < 0.98 * example["BEST_HONEST_LOSS"] < causal.losses[-1]
    grammatical = example["share_grammatical"]
    assert grammatical(leaky.texts) + 0.3 < grammatical(causal.texts)
    assert (tmp_path / "leak.png").read_bytes()[:4] == b"\x89PNG"


@pytest.mark.needs("models", "torch")
def test_gpt2s_scores_give_its_weights(request):
    errors = main_of("gpt2_attention")()
    asked = set(request.config.getoption("--backend").split(",")) & {
        "numpy",
        "torch",
        "jax",
        "cupy",
    }
    assert asked <= {backend for backend, _ in errors}
    assert max(errors.values()) < 2e-5
