"""One forward pass of a transformers model: where its tokens sit among those in the cache."""

from typing import Any, NamedTuple

from attnmask._arrays import Array, Target, host_values, target_of
from attnmask._formula.code import lower
from attnmask._formula.formula import Formula, Leaves
from attnmask._formula.leaves import thaw
from attnmask._layout.grid import Grid
from attnmask._layout.texts import same_text
from attnmask._masks.mask import Mask, pack, unpack
from attnmask.export._cells import workplace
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
    if not formula.placement:
        return formula, leaves
    same = isinstance(leaves[0], int) and isinstance(past, int) and leaves[0] == past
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


def require(condition: Array, message: str) -> None:
    """Raise at once on the host. A device checks for itself, so that nothing waits for it."""
    import torch

    if host_values(condition) is None:
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
