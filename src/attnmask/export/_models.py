"""What a transformers model does with a mask of its own, read from its code and its config."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, NoReturn

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"

# transformers' mask builders. Each returns a 4-D mask unchanged, which is what the exporter needs.
_BUILDERS = {
    "create_causal_mask": FULL,
    "create_bidirectional_mask": FULL,
    "create_sliding_window_causal_mask": SLIDING,
    "create_bidirectional_sliding_window_mask": SLIDING,
    "create_chunked_causal_mask": CHUNKED,
}


class Kind(NamedTuple):
    """The layers that share one mask."""

    name: str
    layer: int  # the first of them
    size: int | None  # of their window or chunk


class Model(NamedTuple):
    """The facts that decide a model's mask."""

    kinds: list[Kind]
    causal: bool | None  # what it does when given no mask; None if it does not say
    first_position: int


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.lru_cache(maxsize=128)
def _read(cls: type) -> tuple[frozenset[str], bool]:
    """The kinds of mask that a module class builds, and whether it takes position ids."""
    methods = [x for base in cls.__mro__ for x in vars(base).values() if inspect.isfunction(x)]
    names = {name for method in methods for name in _names(inspect.unwrap(method).__code__)}
    forwards = [inspect.signature(x).parameters for x in methods if x.__name__ == "forward"]
    kinds = frozenset(kind for name, kind in _BUILDERS.items() if name in names)
    return kinds, any("position_ids" in parameters for parameters in forwards)


def describe(model: Any) -> Model:
    """The facts about a model; raises if a mask and position ids cannot fully steer it."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; unwrap it (.module), "
            "or for torch's own nn.Transformer use to_transformer"
        )
    config = model.config.get_text_config()

    def refuse(reason: str, remedy: str = "run one text a row, with its own 2-D mask") -> NoReturn:
        raise ValueError(f"this {config.model_type} model {reason}; {remedy}")

    if model.config.is_encoder_decoder:
        refuse("has an encoder and a decoder, which one mask cannot describe")
    if config._attn_implementation not in ("eager", "sdpa"):
        refuse(
            f"uses {config._attn_implementation}, which takes no 4-D mask",
            'load it with attn_implementation="sdpa" or "eager"',
        )
    parts = (part for part in model.modules() if vars(part).get("config") is config)
    body = next((part for part in parts if _read(type(part))[0]), None)
    if body is None or "attention_layers" in vars(config):
        refuse("masks attention in a way of its own, which a 4-D mask does not replace")
    builds, takes_positions = _read(type(body))
    if not takes_positions or vars(config).get("alibi") or hasattr(body, "get_rope_index"):
        refuse("does not take its positions from position_ids")
    layers = _layers(config, builds)
    if body._is_stateful or not set(layers) <= builds:
        refuse("has layers that mix tokens in other ways than masked attention")
    sizes = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}
    kinds = [
        Kind(name, layers.index(name), None if name == FULL else getattr(config, sizes[name]))
        for name in dict.fromkeys(layers)
    ]
    said = (vars(part)["is_causal"] for part in body.modules() if "is_causal" in vars(part))
    causal = next(said, None) if vars(config).get("is_causal", True) else False
    embeddings: Any = body._modules.get("embeddings")
    after_padding = hasattr(embeddings, "create_position_ids_from_input_ids")  # as in RoBERTa
    return Model(kinds, causal, embeddings.padding_idx + 1 if after_padding else 0)


def _layers(config: Any, builds: frozenset[str]) -> list[str]:
    """Each layer's kind, or the one kind of all layers. A model ignores fields it does not declare."""
    if hasattr(type(config), "layer_types") and config.layer_types:
        return list(config.layer_types)
    return [SLIDING if SLIDING in builds and getattr(config, "sliding_window", None) else FULL]
