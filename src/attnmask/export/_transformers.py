"""transformers: a 4-D mask replaces the model's own, so its window is applied here."""

import math
from typing import Any

import numpy as np

from attnmask._arrays import Array, Target, target_of
from attnmask._layout.factors import Outline, has_keys, outline
from attnmask._masks.mask import Mask
from attnmask._ops.inputs import check_batch
from attnmask.export._cells import built, check_tensor, moved, show_own_keys
from attnmask.export._models import CHUNKED, Kind, Model, describe
from attnmask.export._positions import counted_positions, given_positions, key_positions
from attnmask.export._step import Step, next_step, require


def to_transformers(
    mask: Mask, model: Any, input_ids: Array, *, cache: Any = None, position_ids: Array = None
) -> dict[str, Any]:
    """`attention_mask` and `position_ids` for a forward pass of an eager or sdpa model.

    >>> import torch, transformers
    >>> model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    >>> mask, ids = am.causal() & am.same_document(lengths=[3, 2]), torch.tensor([[5, 6, 7, 8, 9]])
    >>> am.export.to_transformers(mask, model, ids)["position_ids"]
    tensor([[0, 1, 2, 0, 1]])

    With a `cache`, which you pass to the model as well, `input_ids` are the new tokens and the mask
    describes the whole sequence. The model's own sliding window stays, measured in position ids.

    A token's position is the number of tokens before it in its own document or branch, padding left
    out. To choose others, as `from_dense` may need, pass `position_ids` for the whole sequence.
    """
    check_tensor("input_ids", input_ids, 2, "(batch, tokens)")
    facts, batch, target = describe(model), input_ids.shape[0], target_of(input_ids)
    step = next_step(mask, facts, cache, input_ids)
    if step.grid.batch is not None:
        check_batch(step.grid, "input_ids", input_ids.shape, 2)
    counted = position_ids is None
    if counted:
        positions, cached = counted_positions(step)
    else:
        positions, cached = given_positions(step, position_ids, batch)
    numbered = _for_each_row(positions, batch, target, facts.first_position if counted else 0)
    form = outline(step.grid, step.target) if counted else None
    if form is not None and _model_builds(form, step, facts, cache):
        valid = None if form.keys is None else _for_each_row(form.keys[:, 0], batch, target)
        return {"attention_mask": valid, "position_ids": numbered}
    visible, masks = built(step.grid, step.target), {}
    for kind in facts.kinds:
        near = visible
        if kind.size is not None and (not counted or step.grid.kv_len > kind.size):
            keys = key_positions(step, visible, positions, cached)
            near = visible & _within(kind, facts, positions[:, :, None], keys)
        masks[kind.name] = _bias(_as_cached(step, near, kind, cache), model.dtype).expand(
            batch, -1, -1, -1
        )
    bias = masks if len(masks) > 1 else masks[facts.kinds[0].name]
    return {"attention_mask": bias, "position_ids": numbered}


def _for_each_row(x: Array, batch: int, target: Target, shift: int = 0) -> Array:
    """`(batch or 1, tokens)` values plus `shift`, as a new `(batch, tokens)` int64 tensor."""
    if isinstance(x, np.ndarray):
        return moved(np.add(x, shift, out=np.empty((batch, x.shape[1]), np.int64)), target)
    return x.expand(batch, -1).long() + shift


def _model_builds(form: Outline, step: Step, facts: Model, cache: Any) -> bool:
    """Whether the model makes exactly this mask by itself, from its 2-D padding mask or none."""
    grid = step.grid
    if facts.causal is None or not isinstance(step.past, int) or not has_keys(grid, form):
        return False
    if (form.low, form.high) != (None, step.past if facts.causal and grid.q_len > 1 else None):
        return False
    full = [kind.layer for kind in facts.kinds if kind.size is None]
    if cache is not None and any(cache.get_mask_sizes(grid.q_len, layer)[1] for layer in full):
        return False  # the cache slides although the model does not
    # It measures a window in slots, padding included.
    return form.keys is None or all(grid.kv_len <= (kind.size or math.inf) for kind in facts.kinds)


def _within(kind: Kind, facts: Model, q: Array, k: Array) -> Array:
    if kind.name == CHUNKED:
        return q // kind.size == k // kind.size
    if facts.causal is False:
        return (k >= q - kind.size) & (k <= q + kind.size)
    return k > q - kind.size


def _as_cached(step: Step, visible: Array, kind: Kind, cache: Any) -> Array:
    """The cells of the keys that some layers' cache holds. It fills `visible`'s empty rows."""
    (_, xp, device), (rows, q_len, kv_len) = step.target, visible.shape
    width, start = (kv_len, 0) if cache is None else cache.get_mask_sizes(q_len, kind.layer)
    if start:
        require(
            ~visible[:, :, :start].any(),
            "the mask needs keys that this sliding cache has dropped, because it counts padding "
            "and other branches too; use DynamicCache() with no config, which keeps them all",
        )
    visible = visible[:, :, start : start + width]
    if xp is np:
        show_own_keys(visible, step.past - start)
    else:
        visible[:, xp.arange(q_len, device=device), step.q[:, 0] - start] |= ~visible.any(-1)
    if visible.shape[2] == width:
        return visible
    unused = xp.zeros((rows, q_len, width - visible.shape[2]), dtype=xp.bool, device=device)
    return xp.concat([visible, unused], axis=2)


def _bias(visible: Array, dtype: Any) -> Array:
    """The additive `(batch or 1, 1, q, kv)` tensor."""
    import torch

    from attnmask._backends.on_torch.cpu.select import cached, fill_bits

    hidden = ~visible[:, None]
    if isinstance(hidden, np.ndarray):  # several times as fast as a select
        return torch.from_numpy(hidden * cached(fill_bits, dtype, "-inf")).view(dtype)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)
