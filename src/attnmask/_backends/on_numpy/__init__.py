"""NumPy: copy and fill whole rectangles, and work in place on blocks that stay in cache."""

from attnmask._backends.on_numpy.masking import apply, build, check_out
from attnmask._backends.on_numpy.weights import attention, softmax

__all__ = ["apply", "attention", "build", "check_out", "softmax"]
