"""transformers: a 4-D mask replaces the model's own, so its window and positions are redone here."""

import math
from typing import Any, NamedTuple

from attnmask._arrays import Array, Target, host_values, target_of
from attnmask._formula.code import lower
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import read_integers, thaw
from attnmask._layout.factors import factors, has_keys, outline, tested
from attnmask._layout.grid import Grid
from attnmask._layout.texts import same_text
from attnmask._layout.vectors import Vectors, extent
from attnmask._masks.mask import Mask, pack, unpack
from attnmask._ops.inputs import check_batch
from attnmask.export._cells import built, check_tensor, moved
from attnmask.export._models import CHUNKED, Kind, Model, describe


class _Step(NamedTuple):
    """One forward pass: the mask, and the slots of its new tokens after those in the cache."""

    grid: Grid
    texts: Grid  # the same with padding, documents and trees alone
    past: Any  # an int, or a static cache's counter on a device
    q: Array  # (q_len, 1)
    k: Array  # (kv_len,)
    target: Target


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
    facts, (batch, q_len) = describe(model), input_ids.shape[:2]
    step = _step(mask, facts, cache, q_len, target_of(input_ids))
    if step.grid.batch is not None:
        check_batch(step.grid, "input_ids", input_ids.shape, 2)
    if position_ids is None:
        positions, cached = _positions(step)
        attention_mask = _own_form(step, facts, batch)
    else:
        positions, cached = _given_positions(step, position_ids, batch)
        attention_mask = _NEEDS_4D
    if attention_mask is _NEEDS_4D:
        visible, dtype, masks = built(step.grid, step.target), model.dtype, {}
        for kind in facts.kinds:
            near = visible
            if kind.size is not None and (position_ids is not None or step.grid.kv_len > kind.size):
                keys = _key_positions(step, visible, positions, cached)
                near = visible & _within(kind, facts, positions[:, :, None], keys)
            masks[kind.name] = _bias(step, near, kind, cache, dtype).expand(batch, -1, -1, -1)
        attention_mask = masks if len(masks) > 1 else masks[facts.kinds[0].name]
    first = facts.first_position if position_ids is None else 0
    return {"attention_mask": attention_mask, "position_ids": positions.expand(batch, -1) + first}


_NEEDS_4D = object()


def _step(mask: Mask, facts: Model, cache: Any, q_len: int, target: Target) -> _Step:
    if cache is not None and not hasattr(cache, "get_mask_sizes"):
        raise TypeError(f"cache must be a transformers Cache, got {type(cache).__name__}")
    layer, xp = facts.kinds[0].layer, target.xp
    past = 0 if cache is None else cache.get_seq_length(layer)
    past = past if isinstance(past, int) or host_values(past) is None else int(past)
    known = isinstance(past, int)
    kv_len = past + q_len if known else 0
    if cache is not None:
        room = min(sum(cache.get_mask_sizes(q_len, kind.layer)) for kind in facts.kinds)
        if room < kv_len:
            raise ValueError(f"the cache holds {room} tokens, but this step needs {kv_len}")
        if not known:
            past, kv_len = past.to(target.device), sum(cache.get_mask_sizes(q_len, layer))
    q, k = xp.arange(q_len, device=target.device) + past, xp.arange(kv_len, device=target.device)
    formula, leaves = _unplaced(mask, past)
    if not known:
        written = xp.where(k < past + q_len, k, -1)
        formula, leaves = unpack(pack(formula, leaves).at(q_positions=q, kv_positions=written))
    elif cache is not None and not _has_own_rows(formula, leaves, q_len):
        formula, leaves = unpack(pack(formula, leaves).at(past))
    texts = Grid(same_text(formula, prefixes=True), leaves, q_len, kv_len)
    return _Step(Grid(formula, leaves, q_len, kv_len), texts, past, q[:, None], k, target)


def _unplaced(mask: Mask, past: Any) -> tuple[Formula, Leaves]:
    formula, leaves = unpack(mask)
    same = isinstance(leaves[0], int) and isinstance(past, int) and leaves[0] == past
    if formula.placement not in ("", "end") and not same:
        raise ValueError(
            "the new tokens follow those in the cache, but the mask is placed elsewhere, or where "
            "that cannot be checked; leave .at out and pass cache="
        )
    return formula._replace(placement=""), (None, None, *leaves[2:])


def _has_own_rows(formula: Formula, leaves: Leaves, q_len: int) -> bool:
    """Whether the mask is an array with rows for the new tokens alone."""
    code, values = lower(formula.program), [thaw(leaf) for leaf in leaves]
    rows = [extent(demand.step, values) for demand in code.demands if demand.step[0] == "rows"]
    return not code.relates and q_len in rows


def _own_form(step: _Step, facts: Model, batch: int) -> Any:
    """No mask or a 2-D one, where the model makes exactly the right mask from it."""
    grid, form = step.grid, outline(step.grid, step.target)
    if form is None or facts.causal is None or form.low is not None or not has_keys(grid, form):
        return _NEEDS_4D
    if not isinstance(step.past, int):
        return _NEEDS_4D
    if form.high != (step.past if facts.causal and grid.q_len > 1 else None):
        return _NEEDS_4D
    if form.keys is None:
        return None
    if any(kind.size is not None and grid.kv_len > kind.size for kind in facts.kinds):
        return _NEEDS_4D  # the model would measure its window in slots
    return moved(form.keys[:, 0], step.target).expand(batch, -1).long()


def _positions(step: _Step) -> tuple[Array, Array]:
    """The new tokens' position ids, and those of all keys if no query is needed to tell them."""
    parts, xp = factors(step.texts), step.target.xp
    if parts.groups or parts.other or parts.queries:
        earlier = step.k != step.q if step.texts.formula.tree else step.k < step.q
        before = (built(step.texts, step.target) & earlier).view(xp.uint8)
        return before.sum(-1, dtype=xp.int32).long(), None
    if not parts.keys:
        return step.q.T, step.k[None]
    valid = tested(Vectors(step.texts, step.target), parts.keys)[:, 0].long()
    cached = valid.cumsum(-1) - valid
    return cached[:, step.q[:, 0]], cached


def _given_positions(step: _Step, position_ids: Any, batch: int) -> tuple[Array, Array]:
    given = read_integers("position_ids", position_ids, (1, 2), "(tokens,) or (batch, tokens)")
    given = step.target.xp.asarray(given, device=step.target.device, copy=True).long()
    given = given if given.ndim == 2 else given[None]
    if given.shape[1] != step.grid.kv_len or given.shape[0] not in (1, batch):
        raise ValueError(
            f"position_ids must cover the whole sequence, cache included: expected shape "
            f"({batch}, {step.grid.kv_len}), got {tuple(given.shape)}"
        )
    return given[:, step.q[:, 0]], given


def _key_positions(step: _Step, visible: Array, positions: Array, cached: Array) -> Array:
    """The position ids of the keys, broadcastable to `(batch, q, kv)`."""
    if cached is not None:
        return cached[:, None, :]
    own = positions[:, None, (step.k - step.past).clamp(0, step.grid.q_len - 1)]
    if isinstance(step.past, int) and step.past == 0:
        return own
    text, old = built(step.texts, step.target), step.k < step.past
    _require(
        ~(visible & ~text & old).any(),
        "the model's window needs the positions of cached keys from other documents; "
        "pass position_ids for the whole sequence",
    )
    return step.target.xp.where(old, text.cumsum(-1) - 1, own)


def _within(kind: Kind, facts: Model, q: Array, k: Array) -> Array:
    if kind.name == CHUNKED:
        return q // kind.size == k // kind.size
    if facts.causal is False:
        return (k >= q - kind.size) & (k <= q + kind.size)
    return k > q - kind.size


def _bias(step: _Step, visible: Array, kind: Kind, cache: Any, dtype: Any) -> Array:
    """The additive mask of some layers, as wide as their cache, with no row left empty."""
    xp, (q_len, kv_len) = step.target.xp, visible.shape[1:]
    width, start = (kv_len, 0) if cache is None else cache.get_mask_sizes(q_len, kind.layer)
    if start:
        _require(
            ~visible[:, :, :start].any(),
            "the mask needs keys that this sliding cache has dropped, because it counts padding "
            "and other branches too; use DynamicCache() with no config, which keeps them all",
        )
    visible = visible[:, :, start : start + width]
    bias = xp.full((len(visible), q_len, width), -math.inf, dtype=dtype, device=step.target.device)
    bias[:, :, : visible.shape[2]].masked_fill_(visible, 0)
    own = (step.q - start).expand(len(bias), -1, -1)
    seen = visible.view(xp.uint8).amax(-1, keepdim=True) > 0
    return bias.scatter_(2, own, bias.gather(2, own).masked_fill_(~seen, 0))[:, None]


def _require(condition: Array, message: str) -> None:
    """Raise at once on the host. A device checks for itself, so that nothing waits for it."""
    import torch

    if host_values(condition) is None:
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
