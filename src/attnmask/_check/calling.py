"""What a model shows about how it wants to be called."""

import contextlib
import inspect
from typing import Any

from attnmask._arrays import Array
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
    if takes_text and not {"input_ids", "inputs_embeds", "encoder_outputs"} & set(kwargs):
        kwargs[name] = x  # the encoder reads this one all along
    return f"decoder_{name}", kwargs
