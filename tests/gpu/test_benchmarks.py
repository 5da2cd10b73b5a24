"""The GPU benchmarks at a small size, so that they work when a GPU comes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from backends import to_numpy

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.needs("kernels")


@pytest.fixture
def suite(gpu_paths, xp, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import gpu_cases

    monkeypatch.setattr(gpu_cases, "HEADS", 2)
    if xp.name == "torch":  # Inductor's CPU FlexAttention gives no lse and no gradient
        from attnmask._backends.on_torch import flex_attention

        compile_with = xp.module.compile
        monkeypatch.setattr("torch.compile", lambda f, **_: compile_with(f, backend="eager"))
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
        monkeypatch.setattr(flex_attention, "_compiled", flex_attention._compiled.__wrapped__)
    return gpu_cases


@pytest.mark.only("numpy", "torch")
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by torch's create_block_mask
def test_paths_and_peers_agree(xp, suite):
    extra = ["softmax backward"] if xp.library == "torch" else []
    cases = [
        *[(suite.scores, x, "documents", 20) for x in ["apply", "in place", "softmax", *extra]],
        *[(suite.attention, name, 40, bool(extra)) for name in ("causal", "documents")],
    ]
    for make, *arguments in cases:
        case = make(xp, *arguments)
        ours = to_numpy(case.ours()[0])
        for peer in case.peers.values():
            np.testing.assert_allclose(ours, to_numpy(peer()[0]), 0.1, 0.1)


def test_the_command_says_when_it_did_not_run(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = subprocess.run(
        [sys.executable, ROOT / "benchmarks/gpu.py"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout.count("DID NOT RUN")) == (2, 3), run.stdout + run.stderr
