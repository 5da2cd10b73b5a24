"""Sends arrays down the GPU paths. CPU tensors stand for CUDA ones, and NumPy arrays for CuPy's."""

import contextlib

import numpy as np
import pytest
from gpu import stand_ins

from attnmask._backends import on_cupy, on_numpy, stacked
from attnmask._backends.switch import VARIABLE
from attnmask._layout.cache import CACHE

OPERATIONS = ("apply", "softmax", "attention")


@pytest.fixture
def gpu_paths(xp, monkeypatch):
    """The default GPU paths, on whichever device `xp` names."""
    monkeypatch.delenv(VARIABLE, raising=False)
    with contextlib.ExitStack() as stack:
        if xp.name == "numpy":
            for name in OPERATIONS:
                monkeypatch.setattr(on_numpy, name, getattr(on_cupy, name))
            monkeypatch.setattr(on_cupy.kernels, "_kernel", stand_ins.raw_kernel)
            monkeypatch.setattr(on_cupy.kernels, "_LANES", 1)
        elif xp.name == "strict":
            monkeypatch.setattr("attnmask._backends.portable.attention", stacked.attention)
        elif xp.name == "torch":
            from attnmask._backends import on_torch
            from attnmask._backends.on_torch import gpu, graph

            for name in OPERATIONS:
                monkeypatch.setattr(on_torch, name, getattr(gpu, name))
            monkeypatch.setattr(gpu, "_on_cuda", lambda x: True)
            monkeypatch.setattr(graph, "_engine", lambda q: gpu.banded)
            monkeypatch.setattr(gpu.banded.fused, "has_kernels", lambda device: True)
            stack.enter_context(stand_ins.fused_kernels())
        stack.enter_context(np.errstate(all="ignore"))  # a GPU does not warn
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    """Stacks even small and dense masks, as only large sparse ones would be."""
    monkeypatch.setattr(stacked, "_TILE", 4)
    monkeypatch.setattr(stacked, "_WORTH", np.inf)
    CACHE.reset()
    yield
    CACHE.reset()
