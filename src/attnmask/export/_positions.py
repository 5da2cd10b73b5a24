"""The position ids of one forward pass: a token's is the number before it in its own text."""

from typing import Any

import numpy as np

from attnmask._arrays import Array
from attnmask._formula.leaves import read_integers
from attnmask._layout.factors import factors, tested
from attnmask._layout.vectors import Vectors
from attnmask.export._cells import built
from attnmask.export._step import Step, require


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
    order: Any = ...  # an index that puts each document in one piece
    if xp is not np or (labels[:, 1:] < labels[:, :-1]).any():
        rows = xp.arange(labels.shape[0], device=labels.device)[:, None]
        order = rows, xp.argsort(labels, stable=True)
    labels, before = labels[order], _count_before(xp, valid[order])
    at_starts = xp.zeros_like(before)
    at_starts[:, 1:] = before[:, 1:] * (labels[:, 1:] != labels[:, :-1])
    before -= np.maximum.accumulate(at_starts, -1) if xp is np else at_starts.cummax(-1).values
    counts = xp.empty_like(before)
    counts[order] = before
    return counts


def given_positions(step: Step, position_ids: Any, batch: int) -> tuple[Array, Array]:
    """As `counted_positions`, from the caller's ids for the whole sequence."""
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
