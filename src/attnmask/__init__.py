"""Attention masks for NumPy, PyTorch, JAX and CuPy. Everywhere, True means "may attend"."""

import importlib
from typing import TYPE_CHECKING

from attnmask._formula.terms import K, Q
from attnmask._masks.define import pattern, per_row, per_token
from attnmask._masks.dense import from_dense
from attnmask._masks.documents import same_document
from attnmask._masks.mask import Mask
from attnmask._masks.patterns import (
    band,
    bidirectional,
    block_causal,
    block_diffusion,
    causal,
    dilated,
    first_keys,
    from_function,
    global_tokens,
    key_padding,
    neighborhood,
    prefix_lm,
    same_chunk,
    sliding_window,
)
from attnmask._masks.tree import tree
from attnmask._ops.attention import attention, merge_attention
from attnmask._ops.labels import next_token_labels
from attnmask._ops.scores import apply_causal_mask, apply_mask, build_causal_mask, masked_softmax

if TYPE_CHECKING:
    from attnmask import export as export
    from attnmask import plot as plot
    from attnmask._check.api import assert_causal, assert_mask, check_causal, check_mask
    from attnmask._check.report import Report
else:

    def __getattr__(name):
        """The checker loads on first use; it would double the time that this import takes."""
        if name in ("export", "plot"):  # not in __all__, which must work without matplotlib
            return importlib.import_module(f"attnmask.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'attnmask' has no attribute {name!r}")
        return getattr(importlib.import_module("attnmask._check.api"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "K",
    "Mask",
    "Q",
    "Report",
    "apply_causal_mask",
    "apply_mask",
    "assert_causal",
    "assert_mask",
    "attention",
    "band",
    "bidirectional",
    "block_causal",
    "block_diffusion",
    "build_causal_mask",
    "causal",
    "check_causal",
    "check_mask",
    "dilated",
    "first_keys",
    "from_dense",
    "from_function",
    "global_tokens",
    "key_padding",
    "masked_softmax",
    "merge_attention",
    "neighborhood",
    "next_token_labels",
    "pattern",
    "per_row",
    "per_token",
    "prefix_lm",
    "same_chunk",
    "same_document",
    "sliding_window",
    "tree",
]
