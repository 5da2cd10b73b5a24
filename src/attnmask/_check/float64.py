"""Runs any torch code in float64 without copying or changing the model. Imports torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

NARROW = (torch.float32, torch.float16, torch.bfloat16)
CASTS = ("float", "half", "bfloat16")
# Their first argument keeps its dtype, since a write to a widened copy would be lost.
SHARING = ("__get__", "__set__", "__getitem__", "__setitem__", "size", "dim", "view", "narrow")
IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in NARROW else value
    if isinstance(value, torch.dtype):
        return torch.float64 if value in NARROW else value
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return value


def _grouped_mm(
    rows: Any, weights: Any, offs: Any, bias: None = None, out_dtype: Any = None
) -> Any:
    """The product that mixtures of experts use; torch has no float64 kernel for it."""
    out = rows.new_zeros(len(rows), weights.shape[-1], dtype=torch.float64)
    stops = offs.tolist()
    for weight, start, stop in zip(weights, [0, *stops], stops, strict=False):
        out[start:stop] = rows[start:stop].double() @ weight.double()
    return out


class Float64(TorchFunctionMode):
    """Widens each operation's arguments as it is called, and skips dropout.

    Dropout inside an expert draws as many numbers as the expert has tokens, so a later token
    shifts the draws of an earlier one, which is no leak.

    With `active=False` nothing changes except that a mode is on. That alone turns some fused
    paths off, so it is the control for a leak that vanishes.
    """

    def __init__(self, active: bool = True) -> None:
        self.active = active
        self.skipped_dropout = self.saw_fft = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not self.active:
            return func(*args, **kwargs)
        if "dropout" in name and func.__module__ == "torch.nn.functional":
            self.skipped_dropout |= bool(kwargs["training"] and kwargs["p"])
            return args[0]
        self.saw_fft |= name.startswith("fft_")
        if name in CASTS:
            return args[0].double()
        if name.endswith("grouped_mm"):
            return _grouped_mm(*args, **kwargs)
        in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        kept = int(in_place or name in SHARING)
        kwargs = {key: value if key == "out" else _widen(value) for key, value in kwargs.items()}
        result = func(*args[:kept], *_widen(tuple(args[kept:])), **kwargs)
        return result if kept and isinstance(result, torch.Tensor) else _widen(result)
