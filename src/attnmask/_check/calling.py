"""What a model shows about how it wants to be called."""

import contextlib
import inspect
from typing import Any

import numpy as np

from attnmask._arrays import Array, library_of, to_host
from attnmask._check.compare import is_float
from attnmask._check.options import Options


def embedding_size(model: Any, torch_modules: list[Any], largest_id: int) -> int | None:
    """A number of ids that the model's token embedding is sure to hold, if it shows one."""
    if len(torch_modules) != 1 or torch_modules[0] is not model:
        return None  # a wrapper may shift the ids before it embeds them
    with contextlib.suppress(NotImplementedError, AttributeError):
        return int(model.get_input_embeddings().num_embeddings)
    sizes = [getattr(module, "num_embeddings", 0) for module in model.modules()]
    return min((size for size in sizes if size > largest_id), default=None)


def keywords(model: Any, x: Array, options: Options) -> tuple[str | None, dict[str, Any]]:
    """The keyword that takes `x`, if any, and the others.

    Of a transformers encoder-decoder, the decoder gets `x`.
    """
    name, kwargs = options.input_name, dict(options.kwargs)
    if name is not None or options.args or not hasattr(model, "main_input_name"):
        return name, kwargs
    name = "inputs_embeds" if is_float(x) else "input_ids"
    takes_text = model.main_input_name == "input_ids"
    if f"decoder_{name}" not in inspect.signature(model.forward).parameters:
        return name if takes_text else None, kwargs
    if f"decoder_{name}" in kwargs:
        raise ValueError(
            f"x goes to the decoder as decoder_{name}, which kwargs holds too. Pass the decoder's "
            f"tokens as x and the encoder's as kwargs={{'{model.main_input_name}': source}}."
        )
    if takes_text and not {"input_ids", "inputs_embeds", "encoder_outputs"} & set(kwargs):
        kwargs[name] = x  # the encoder reads this one all along
    return f"decoder_{name}", kwargs


def real_tokens(input_name: str | None, kwargs: dict[str, Any], shape: tuple[int, ...]) -> Array:
    """(batch, time): False where a tokenizer's `attention_mask` among `kwargs` marks padding."""
    is_decoder = (input_name or "").startswith("decoder_")
    mask: Any = kwargs.get("decoder_" * is_decoder + "attention_mask")
    is_transformers = (input_name or "").endswith(("input_ids", "inputs_embeds"))
    if is_transformers and library_of(mask) and tuple(mask.shape) == shape:
        return to_host(mask != 0)
    return np.ones(shape, bool)
