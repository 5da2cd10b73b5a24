"""NumPy: copy and fill whole rectangles, and work in place on blocks that stay in cache."""

from attnmask._backends.on_numpy.attention import attention
from attnmask._backends.on_numpy.masking import apply, bias, build, check_out
from attnmask._backends.on_numpy.softmax import softmax
from attnmask._backends.portable import merge

__all__ = ["apply", "attention", "bias", "build", "check_out", "merge", "softmax"]
