"""torch's attention modules, where True means hidden and an empty row gives NaN."""

from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import Array, target_of
from attnmask._formula.leaves import LIMIT
from attnmask._formula.terms import K, Q
from attnmask._layout.factors import Outline, has_keys, outline
from attnmask._layout.grid import Grid
from attnmask._masks.define import pattern, reused
from attnmask._masks.mask import Mask, unpack
from attnmask._masks.patterns import bidirectional
from attnmask._ops.inputs import check_batch
from attnmask.export._cells import answered, built, check_tensor, moved, paired, workplace


class _Arguments(NamedTuple):
    mask: Array
    padding: Array
    causal: bool

    def named(self, prefix: str) -> dict[str, Any]:
        names = (f"{prefix}_mask", f"{prefix}_key_padding_mask", f"{prefix}_is_causal")
        return dict(zip(names, self, strict=True))


def to_multihead_attention(mask: Mask, module: Any, query: Array, key: Array) -> dict[str, Any]:
    """Keyword arguments for an `nn.MultiheadAttention`, called as `module(query, key, value, ...)`.

    >>> import torch
    >>> mha, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.zeros(1, 3, 8)
    >>> am.export.to_multihead_attention(am.key_padding([1, 1, 0]), mha, x, x)
    {'attn_mask': None, 'key_padding_mask': tensor([[False, False,  True]]), 'is_causal': False}

    A query that sees no key sees its own instead. In cross-attention it has none, which raises if
    the mask's data is on the host; otherwise it gives zeros if you pass `need_weights=False`.
    """
    import torch

    module = _unwrapped(module)
    if not isinstance(module, torch.nn.MultiheadAttention):
        raise TypeError(
            f"module must be an nn.MultiheadAttention, got {type(module).__name__}; "
            "for a transformer or one of its layers use to_transformer"
        )
    hidden, padding, causal = _arguments(mask, module, query, key)
    return {"attn_mask": hidden, "key_padding_mask": padding, "is_causal": causal}


def to_transformer(
    mask: Mask,
    module: Any,
    *inputs: Array,
    memory_mask: Mask | None = None,
    src_mask: Mask | None = None,
) -> dict[str, Any]:
    """Keyword arguments for `module(*inputs, ...)`: an `nn.Transformer`, a stack or a layer.

    >>> import torch
    >>> layer, x = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True), torch.zeros(1, 3, 8)
    >>> layer(x, **am.export.to_transformer(am.sliding_window(2), layer, x)).shape
    torch.Size([1, 3, 8])

    `mask` is the self-attention of an encoder, or of the decoder if there is one. `memory_mask` is
    the decoder's cross-attention, and `src_mask` the encoder of an `nn.Transformer`.
    """
    from torch import nn

    module = _unwrapped(module)
    if isinstance(module, nn.Transformer):
        src, tgt = _inputs(module, inputs, "src", "tgt")
        if src_mask is not None and memory_mask is None:
            raise TypeError(
                "with src_mask, pass memory_mask too, or the decoder would read what it hides: "
                "usually the source's key_padding(...), or bidirectional() to read everything"
            )
        encoder = _encoder(_or_all(src_mask), module.encoder, src).named("src")
        return encoder | _decoder(mask, _or_all(memory_mask), module.decoder, tgt, src)
    decodes = isinstance(module, (nn.TransformerDecoder, nn.TransformerDecoderLayer))
    if not decodes and not isinstance(module, (nn.TransformerEncoder, nn.TransformerEncoderLayer)):
        raise TypeError(
            "module must be an nn.Transformer, or its encoder, decoder or one of their layers, got "
            f"{type(module).__name__}; for a Hugging Face model use to_transformers"
        )
    if src_mask is not None or (memory_mask is not None and not decodes):
        name = "memory_mask" if src_mask is None else "src_mask"
        raise TypeError(f"a {type(module).__name__} takes no {name}; its own mask comes first")
    if decodes:
        tgt, memory = _inputs(module, inputs, "tgt", "memory")
        return _decoder(mask, _or_all(memory_mask), module, tgt, memory)
    hidden, padding, causal = _encoder(mask, module, *_inputs(module, inputs, "src"))
    name = "mask" if isinstance(module, nn.TransformerEncoder) else "src_mask"
    return {name: hidden, "src_key_padding_mask": padding, "is_causal": causal}


def _unwrapped(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)  # under torch.compile's wrapper


def _or_all(mask: Mask | None) -> Mask:
    return bidirectional() if mask is None else mask


def _inputs(module: Any, inputs: tuple[Array, ...], *names: str) -> tuple[Array, ...]:
    if len(inputs) != len(names):
        raise TypeError(
            f"after a {type(module).__name__}, pass its inputs ({', '.join(names)}); "
            f"got {len(inputs)} arguments"
        )
    return inputs


def _attention(module: Any, name: str) -> Any:
    """The attention called `name` of a layer, which a stack's layers must all lay out alike."""
    found = [getattr(layer, name) for layer in getattr(module, "layers", [module])]
    if any(other.num_heads != found[0].num_heads for other in found):
        raise ValueError("the layers differ in their number of heads; export to each in turn")
    return found[0]


def _encoder(mask: Mask, module: Any, src: Array) -> _Arguments:
    attention = _attention(module, "self_attn")
    hidden, padding, causal = _arguments(mask, attention, src, src)
    nests = getattr(module, "use_nested_tensor", False)
    if hidden is None and padding is not None and nests:  # noqa: SIM102
        # Given padding alone, eval mode packs the batch into a nested tensor. That zeroes padded
        # queries, and without mask_check takes any padding to be on the right. A mask prevents it.
        if not (attention.training and module.mask_check):
            hidden = padding.new_zeros(()).expand(padding.shape[-1], padding.shape[-1])
    return _Arguments(hidden, padding, causal)


def _decoder(mask: Mask, cross: Mask, module: Any, tgt: Array, memory: Array) -> dict[str, Any]:
    itself = _arguments(mask, _attention(module, "self_attn"), tgt, tgt)
    across = _arguments(cross, _attention(module, "multihead_attn"), tgt, memory, cross=True)
    return itself.named("tgt") | across.named("memory")


def _arguments(
    mask: Mask, module: Any, query: Array, key: Array, cross: bool = False
) -> _Arguments:
    for name, x in (("the queries", query), ("the keys", key)):
        check_tensor(name, x, 2, "(tokens, width), with a batch axis where batch_first puts it")
    batched = query.ndim == 3
    axis = 1 if batched and module.batch_first else 0
    batch = query.shape[1 - axis] if batched else 1
    grid, target = Grid(*unpack(mask), query.shape[axis], key.shape[axis]), target_of(query)
    if grid.batch is not None:
        shape = (batch, grid.q_len, query.shape[-1]) if batched else query.shape
        check_batch(grid, "the batch-first input", shape, 3)
    form = outline(grid, target)
    if form is None or not has_keys(grid, form):
        itself = query is key or grid.code.relates or bool(grid.formula.placement)
        own = itself and not cross and paired(grid)
        hidden = ~answered(grid, workplace(grid, query, target), own)
        return _Arguments(moved(_for_each_head(hidden, module.num_heads), target), None, False)
    hidden = padding = None
    if form.banded:
        band = grid if grid.batch is None and form.keys is None else _band_alone(grid, form)
        hidden = moved(~built(band, workplace(band, query, target))[0], target)
    if form.keys is not None:
        padding = ~form.keys[:, 0]  # NumPy, or `has_keys` could not have told
        padding = moved(padding.repeat(batch // len(padding), 0) if batched else padding[0], target)
    # Under the flag, the module would hide the keys that it appends itself.
    appends = module.bias_k is not None or module.add_zero_attn
    return _Arguments(hidden, padding, form.causal and padding is None and not appends)


def _for_each_head(cells: Array, heads: int) -> Array:
    """`(batch or 1, q, kv)` cells as `(batch * heads, q, kv)` or `(q, kv)`."""
    if cells.shape[0] == 1:
        return cells[0]
    if isinstance(cells, np.ndarray):
        return cells.repeat(heads, 0)
    return cells.repeat_interleave(heads, 0)


def _band_alone(grid: Grid, form: Outline) -> Grid:
    low, high = -LIMIT if form.low is None else form.low, LIMIT if form.high is None else form.high
    return Grid(*unpack(_diagonals(low, high)), grid.q_len, grid.kv_len)


@reused
def _diagonals(low: int, high: int) -> Mask:
    return pattern("band", (Q + low <= K) & (Q + high >= K)).at(0)
