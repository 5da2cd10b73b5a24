"""Hand a mask to a framework. Each function is exact on every row with a visible key, or raises.

Importing this package imports no framework.
"""

from attnmask.export._jax import to_jax, to_splash
from attnmask.export._modules import to_multihead_attention, to_transformer
from attnmask.export._torch import to_flex, to_sdpa
from attnmask.export._transformers import to_transformers
from attnmask.export._varlen import to_varlen

__all__ = [
    "to_flex",
    "to_jax",
    "to_multihead_attention",
    "to_sdpa",
    "to_splash",
    "to_transformer",
    "to_transformers",
    "to_varlen",
]
