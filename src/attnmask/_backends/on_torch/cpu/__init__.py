"""The engine for plain CPU tensors. It runs on torch's own threads."""

from attnmask._backends.on_torch.cpu.masking import apply, apply_small, build
from attnmask._backends.on_torch.cpu.select import CPU, can_read
from attnmask._backends.on_torch.cpu.weights import softmax, softmax_backward

__all__ = ["CPU", "apply", "apply_small", "build", "can_read", "softmax", "softmax_backward"]
