"""What a transformers model does with a mask of its own, read from its code and its config."""

import inspect
import weakref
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
_SIZES = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}
# These call a builder, but mix tokens by slot elsewhere, or cannot take what it would give.
_IRREGULAR = ("esm", "gpt_neo", "longformer", "mobilebert", "mpnet", "nystromformer", "ultrabert")
_MIXES = "has layers that mix tokens in other ways than masked attention"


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


class _Body(NamedTuple):
    """The facts that lie in a model's modules. Finding them takes a walk, so they are kept."""

    config: Any  # of the text model
    builds: frozenset[str]
    causal: bool | None
    first_position: int


_BODIES: "weakref.WeakKeyDictionary[Any, _Body]" = weakref.WeakKeyDictionary()


def describe(model: Any) -> Model:
    """The facts about a model; raises if a mask and position ids cannot fully steer it."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise TypeError(
            f"model must be a transformers model, got {type(model).__name__}; unwrap it (.module), "
            "or for torch's own nn.Transformer use to_transformer"
        )
    if model not in _BODIES:
        _BODIES[model] = _inspect(model)
    config, builds, causal, first_position = _BODIES[model]
    if config._attn_implementation not in ("eager", "sdpa"):
        _refuse(
            config,
            f"uses {config._attn_implementation}, which takes no 4-D mask",
            'load it with attn_implementation="sdpa" or "eager"',
        )
    layers = _layers(config, builds)
    if not set(layers) <= builds:
        _refuse(config, _MIXES)
    kinds = [
        Kind(name, layers.index(name), None if name == FULL else getattr(config, _SIZES[name]))
        for name in dict.fromkeys(layers)
    ]
    return Model(kinds, causal if vars(config).get("is_causal", True) else False, first_position)


def _refuse(config: Any, reason: str, remedy: str = "run one text a row") -> NoReturn:
    raise ValueError(f"this {config.model_type} model {reason}; {remedy}")


def _layers(config: Any, builds: frozenset[str]) -> list[str]:
    """Each layer's kind, or the one kind of all. A model ignores fields it does not declare."""
    if hasattr(type(config), "layer_types") and config.layer_types:
        return list(config.layer_types)
    return [SLIDING if SLIDING in builds and getattr(config, "sliding_window", None) else FULL]


def _inspect(model: Any) -> _Body:
    """Find the module that builds the masks, and check that nothing in it gets around them."""
    import torch

    if model.config.is_encoder_decoder:
        _refuse(model.config, "has an encoder and a decoder, which one mask cannot describe")
    config = model.config.get_text_config()
    parts = (part for part in model.modules() if vars(part).get("config") is config)
    body = next((part for part in parts if _builders(part)), None)
    if body is None or config.model_type in _IRREGULAR:
        _refuse(config, "masks attention in a way of its own, which a 4-D mask does not replace")
    if any(isinstance(part, torch.nn.Conv1d) for part in body.modules()):
        _refuse(config, _MIXES)
    forwards = [inspect.signature(x).parameters for x in _methods(body) if x.__name__ == "forward"]
    spatial = any(hasattr(part, "get_rope_index") for part in model.modules())
    if not any("position_ids" in x for x in forwards) or vars(config).get("alibi") or spatial:
        _refuse(config, "does not take its positions from one row of position_ids")
    table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa's positions start after it
    builds = frozenset(_BUILDERS[name] for name in _builders(body))
    return _Body(config, builds, _is_causal(body), 0 if padding is None else padding + 1)


def _is_causal(body: Any) -> bool | None:
    """What the attention layers say, if the body has a builder that agrees with them."""
    flags = (vars(part)["is_causal"] for part in body.modules() if "is_causal" in vars(part))
    said: bool | None = next(flags, None)
    return said if said in ["causal" in name for name in _builders(body)] else None


def _methods(module: Any) -> list[Any]:
    members = [member for base in type(module).__mro__ for member in vars(base).values()]
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


def _builders(module: Any) -> set[str]:
    """The mask builders that a module's own code calls."""
    names = {name for method in _methods(module) for name in _names(method.__code__)}
    return names & _BUILDERS.keys()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
