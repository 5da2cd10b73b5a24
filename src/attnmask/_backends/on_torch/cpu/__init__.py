"""The engine for plain CPU tensors. It runs on torch's own threads."""

from attnmask._backends.on_torch.cpu.building import bias, build
from attnmask._backends.on_torch.cpu.masking import apply, apply_small
from attnmask._backends.on_torch.cpu.weights import softmax, softmax_backward

__all__ = ["apply", "apply_small", "bias", "build", "softmax", "softmax_backward"]
