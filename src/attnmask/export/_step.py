"""One forward pass of a transformers model: where its tokens sit, and their position ids."""

from typing import Any, NamedTuple

import numpy as np

from attnmask._arrays import Array, Target, host_values, target_of
from attnmask._formula.code import lower
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import read_integers, thaw
from attnmask._layout.factors import factors, tested
from attnmask._layout.grid import Grid
from attnmask._layout.texts import same_text
from attnmask._layout.vectors import Vectors
from attnmask._masks.mask import Mask, pack, unpack
from attnmask.export._cells import built, workplace
from attnmask.export._models import Model


class Step(NamedTuple):
    """One forward pass: the mask, and the slots of its new tokens after those in the cache."""

    grid: Grid
    texts: Grid  # the same with padding, documents and trees alone
    past: Any  # an int, or a static cache's counter on a device
    target: Target  # where its arrays are computed: NumPy, if that needs no transfer

    @property
    def q(self) -> Array:
        """The new tokens' slots, `(q_len, 1)`."""
        _, xp, device = self.target
        return xp.arange(self.grid.q_len, device=device)[:, None] + self.past

    @property
    def k(self) -> Array:
        """All slots, `(kv_len,)`."""
        return self.target.xp.arange(self.grid.kv_len, device=self.target.device)

    def of_new(self, x: Array) -> Array:
        """The new tokens' entries of a `(batch, kv_len)` array."""
        return x[:, self.past :] if isinstance(self.past, int) else x[:, self.q[:, 0]]


def next_step(mask: Mask, facts: Model, cache: Any, input_ids: Array) -> Step:
    """The pass that appends `input_ids` to the cache, if there is one."""
    q_len, target = input_ids.shape[1], target_of(input_ids)
    past, kv_len = (0, q_len) if cache is None else _filled(cache, facts, q_len, target)
    formula, leaves = _unplaced(mask, past)
    if not isinstance(past, int):
        q, k = (target.xp.arange(length, device=target.device) for length in (q_len, kv_len))
        q, written = q + past, target.xp.where(k < past + q_len, k, -1)
        formula, leaves = unpack(pack(formula, leaves).at(q_positions=q, kv_positions=written))
    elif cache is not None and not _has_own_rows(formula, leaves, q_len):
        formula, leaves = unpack(pack(formula, leaves).at(past))
    grid = Grid(formula, leaves, q_len, kv_len)
    texts = Grid(same_text(formula, prefixes=True), leaves, q_len, kv_len)
    work = workplace(grid, input_ids, target) if isinstance(past, int) else target
    return Step(grid, texts, past, work)


def _filled(cache: Any, facts: Model, q_len: int, target: Target) -> tuple[Any, int]:
    """How many tokens the cache has seen, and how many slots the mask must cover."""
    if not hasattr(cache, "get_mask_sizes"):
        raise TypeError(f"cache must be a transformers Cache, got {type(cache).__name__}")
    past = cache.get_seq_length(facts.kinds[0].layer)
    rooms = [sum(cache.get_mask_sizes(q_len, kind.layer)) for kind in facts.kinds]
    if not isinstance(past, int):  # a static cache's counter
        if host_values(past) is None:
            return past.to(target.device), rooms[0]
        past = int(past)
    if min(rooms) < past + q_len:
        raise ValueError(f"the cache holds {min(rooms)} tokens, but this step needs {past + q_len}")
    return past, past + q_len


def _unplaced(mask: Mask, past: Any) -> tuple[Formula, Leaves]:
    formula, leaves = unpack(mask)
    same = isinstance(leaves[0], int) and isinstance(past, int) and leaves[0] == past
    if not formula.placement:
        return formula, leaves
    if formula.placement != "end" and not same:
        raise ValueError(
            "the new tokens follow those in the cache, but the mask is placed elsewhere, or where "
            "that cannot be checked; leave .at out and pass cache="
        )
    return formula._replace(placement=""), (None, None, *leaves[2:])


def _has_own_rows(formula: Formula, leaves: Leaves, q_len: int) -> bool:
    """Whether the mask is an array with rows for the new tokens alone."""
    code = lower(formula.program)
    arrays = [thaw(leaves[leaf]) for _, _, (op, leaf) in code.demands if op == "rows"]
    return not code.relates and any(array.shape[-2] == q_len for array in arrays)


def counted_positions(step: Step) -> tuple[Array, Array]:
    """The new tokens' position ids, and those of all keys if no query is needed to tell them."""
    parts, xp = factors(step.texts), step.target.xp
    if parts.other or len(parts.groups) > 1:
        earlier = step.k != step.q if step.texts.formula.tree else step.k < step.q
        return (built(step.texts, step.target) & earlier).sum(-1), None
    if not (parts.keys or parts.groups):
        return step.q.T, step.k[None]
    vectors = Vectors(step.texts, step.target)
    valid = tested(vectors, parts.keys)[:, 0]
    if parts.groups:
        cached = _count_in_documents(xp, valid, vectors.side(parts.groups[0]))
    else:
        cached = _count_before(xp, valid)
    return step.of_new(cached), cached


def _count_before(xp: Any, valid: Array) -> Array:
    counts = xp.astype(valid, xp.int64)
    before = counts.cumsum(-1)
    before -= counts
    return before


def _count_in_documents(xp: Any, valid: Array, labels: Array) -> Array:
    """How many valid tokens with the same label come before each token."""
    if valid.shape != labels.shape:
        valid, labels = xp.broadcast_arrays(valid, labels)
    order: Any = ...
    if xp is not np or (labels[:, 1:] < labels[:, :-1]).any():
        rows = xp.arange(labels.shape[0], device=labels.device)[:, None]
        order = rows, xp.argsort(labels, stable=True)
    labels, before = labels[order], _count_before(xp, valid[order])
    counts = xp.zeros_like(before)  # first of those before each document, at its start
    counts[:, 1:] = before[:, 1:] * (labels[:, 1:] != labels[:, :-1])
    earlier = np.maximum.accumulate(counts, -1) if xp is np else counts.cummax(-1).values
    counts[order] = before - earlier
    return counts


def given_positions(step: Step, position_ids: Any, batch: int) -> tuple[Array, Array]:
    """The same, from the caller's ids for the whole sequence."""
    given = read_integers("position_ids", position_ids, (1, 2), "(tokens,) or (batch, tokens)")
    _, xp, device = step.target
    given = xp.asarray(given, dtype=xp.int64, device=device, copy=True)
    given = given if given.ndim == 2 else given[None]
    if given.shape[1] != step.grid.kv_len or given.shape[0] not in (1, batch):
        raise ValueError(
            f"position_ids must cover the whole sequence, cache included: expected shape "
            f"({batch}, {step.grid.kv_len}), got {tuple(given.shape)}"
        )
    return step.of_new(given), given


def key_positions(step: Step, visible: Array, positions: Array, cached: Array) -> Array:
    """The position ids of the keys, broadcastable to `(batch, q, kv)`."""
    if cached is not None:
        return cached[:, None, :]
    own = positions[:, None, (step.k - step.past).clip(0, step.grid.q_len - 1)]
    if isinstance(step.past, int) and step.past == 0:
        return own
    text, old = built(step.texts, step.target), step.k < step.past
    require(
        ~(visible & ~text & old).any(),
        "the model's window needs the positions of cached keys from other documents; "
        "pass position_ids for the whole sequence",
    )
    if step.grid.formula.tree:
        _require_parents_first(step)
    return step.target.xp.where(old, text.cumsum(-1) - 1, own)


def _require_parents_first(step: Step) -> None:
    """Cached keys are numbered in slot order, which is a branch's order only if parents lead."""
    vectors, leaf = Vectors(step.grid, step.target), 2
    for atom in [item for item in step.grid.formula.program if not isinstance(item, str)]:
        if atom.name == "tree":
            parents, start = vectors.leaf(leaf), vectors.leaf(leaf + 1)
            node = step.target.xp.arange(parents.shape[-1], device=step.target.device)
            cached = node + (start if isinstance(start, int) else start[..., None]) < step.past
            require(
                ~(cached & (parents > node)).any(),
                "a cached node of the tree comes before its parent, so the model's window cannot "
                "be measured; order the nodes parents first, or pass position_ids",
            )
        leaf += atom.leaves


def require(condition: Array, message: str) -> None:
    """Raise at once on the host. A device checks for itself, so that nothing waits for it."""
    import torch

    if host_values(condition) is None:
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
