"""Sends small inputs down the paths that only large ones take."""

import importlib

import pytest

from attnmask._layout.cache import CACHE

LOWERED = {
    "_layout.plan": {"TINY": 0, "_ROW_WORK": 0, "_SHORT": 8, "_WIDTH": 4},
    "_layout.host": {"_MANY": 0},
    "_backends.drawing": {"_IN_CACHE": 700, "_PLANNED": 0},
    "_backends.on_numpy.masking": {"_IN_CACHE": 700, "_FEW": 0},
    "_backends.on_numpy.softmax": {"_FEW": 0},
    "_backends.on_numpy.attention": {"_FEW": 0},
}
LOWERED_FOR_TORCH = {
    "_backends.on_torch.cpu.building": {"_SIDE": 1},
    "_backends.on_torch.cpu.masking": {"_SMALL": 0, "_WARM": 0},
    "_backends.on_torch.cpu.attention": {"is_small": lambda *_: False},
}


@pytest.fixture(params=["usual", "eager"])
def planning(request, xp, monkeypatch):
    """With "eager", even small inputs are planned row by row, narrowed and cut into chunks."""
    if request.param == "eager":
        CACHE.reset()
        for module, values in (LOWERED | (LOWERED_FOR_TORCH if xp.name == "torch" else {})).items():
            for name, value in values.items():
                monkeypatch.setattr(importlib.import_module(f"attnmask.{module}"), name, value)
    yield request.param
    if request.param == "eager":
        CACHE.reset()
