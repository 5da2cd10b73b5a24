"""The ring attention examples, each of which compares itself with one device."""

import subprocess
import sys
from pathlib import Path

import pytest

import attnmask as am

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("library", "reports"),
    [
        pytest.param("torch", 2, marks=pytest.mark.needs("torch")),
        pytest.param("jax", 1, marks=pytest.mark.needs("jax")),
    ],
)
def test_example(library, reports):
    command = [sys.executable, EXAMPLES / f"ring_attention_{library}.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("equal those on one device") == reports


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("boundary", "works"), [(256, False), (200, True)])
def test_a_pair_with_nothing_visible_costs_no_matmul(boundary, works):
    import torch

    chunks = torch.arange(1024).chunk(4)
    mask = am.causal() & am.same_document(lengths=[boundary, 1024 - boundary])
    pair = mask.at(q_positions=torch.cat(chunks[1:3]), kv_positions=torch.cat(chunks[::3]))
    qkv = torch.randn(3, 1, 4, 512, 32, requires_grad=True)
    with torch.autograd.profiler.profile() as profile:  # a dispatch mode would change the path
        output, lse = am.attention(*qkv, pair, return_lse=True)
        torch.autograd.backward([output, lse], [torch.ones_like(output), torch.ones_like(lse)])
    names = {event.name for event in profile.function_events}
    assert any(word in name for name in names for word in ("mm", "dot_product")) == works
    assert bool(qkv.grad.any()) == works
