import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("example", ["packed_documents", "left_padded_cache", "draft_tree"])
def test_matches_separate_runs(example, model):
    assert runpy.run_path(str(EXAMPLES / f"{example}.py"))["main"](model) < 1e-3
