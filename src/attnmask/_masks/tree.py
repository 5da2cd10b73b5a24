"""Trees of draft tokens, for speculative decoding."""

from typing import Any

import numpy as np

from attnmask._arrays import Array, entered, target_of, unsharded
from attnmask._formula.leaves import LIMIT, read_integers
from attnmask._formula.terms import Data, K, Q
from attnmask._masks.define import data_from, pattern, per_row, template
from attnmask._masks.mask import Mask


def tree(parents: Any, start: Any = 0) -> Mask:
    """Node `i` sits at position `start + i`, and sees itself, its ancestors and all before `start`.

    >>> print(am.tree([-1, 0, 0], start=1).show(4))
    # . . .
    # # . .
    # # # .
    # # . #

    `parents` is `(nodes,)` or `(batch, nodes)`, with -1 for a root. Positions before `start` are
    causal. On a device, where nothing is checked, a node that reaches no root is hidden.
    """
    array = read_integers("parents", parents, (1, 2), "(nodes,) or (batch, nodes)")
    first = per_row(start, "start")
    if isinstance(array, np.ndarray):
        walks = np.array([_walk(row) for row in np.atleast_2d(array).tolist()], np.int32)
        walks = walks.reshape(*array.shape[:-1], 2, array.shape[-1] + 1)
        enters, leaves = walks[..., 0, :], walks[..., 1, :]
    else:
        with entered(target_of(array)):
            enters, leaves = _walk_unread(unsharded(array))
    return _tree(data_from(array, parents), first, data_from(enters), data_from(leaves))


@template("token", "row", "token", "token")
def _tree(parents: Data, start: Data, enter: Data, leave: Data) -> Mask:
    q, k = ((x - start).then("max", -1) + 1 for x in (Q, K))  # 0 stands for all before `start`
    below = (enter[k] <= enter[q]) & (enter[q] < leave[k])
    return pattern("tree", below & ((K <= Q) | (Q >= start)), parents, start=start)


def _walk(parents: list[int]) -> tuple[list[int], list[int]]:
    """When a depth-first walk enters and leaves each node; entry 0 is a root above all roots."""
    size = len(parents) + 1
    if parents and not -1 <= min(parents) <= max(parents) < len(parents):
        raise ValueError(
            f"parents must be -1 (a root) or a node index below {len(parents)}, got values from "
            f"{min(parents)} to {max(parents)}; count nodes from 0, not from start"
        )
    children: list[list[int]] = [[] for _ in range(size)]
    for node in range(size - 1, 0, -1):
        children[parents[node - 1] + 1].append(node)
    enters, leaves, stack, time = [-1] * size, [0] * size, [0], 0
    while stack:
        node = stack.pop()
        if node < 0:
            leaves[~node] = time
        else:
            enters[node], time = time, time + 1
            stack.append(~node)
            stack += children[node]
    if time < size:
        raise ValueError(
            f"parents has a cycle: node {enters.index(-1) - 1} never reaches a root, whose parent "
            "is -1"
        )
    return enters, leaves


def _walk_unread(parents: Array) -> tuple[Array, Array]:
    """The same walk on a device or under a trace, where no value can be read.

    It is a linked list of events, ranked by pointer jumping in O(log n) array operations. All rows
    form one forest.
    """
    _, xp, device = target_of(parents)
    rows, size = parents.shape[0] if parents.ndim == 2 else 1, parents.shape[-1] + 1
    total = rows * size
    node = xp.arange(total, device=device)
    base = xp.reshape(node, (rows, size))[:, :1]
    given = xp.astype(xp.reshape(parents, (rows, size - 1)), node.dtype) + 1
    own = xp.reshape(node, (rows, size))[:, 1:]
    given = xp.where((given >= 0) & (given < size), given + base, own)  # a bad index is a cycle
    parent = xp.reshape(xp.concat([base * 0 + total, given], axis=1), (total,))

    order = xp.argsort(parent, stable=True)
    by_parent = xp.take(parent, order)

    def child_at(slot: Array, of: Array, otherwise: Array) -> Array:
        safe = slot % total
        found = (slot < total) & (xp.take(by_parent, safe) == of)
        return xp.where(found, xp.take(order, safe), otherwise)

    # Event i enters node i, event total + i leaves it, and event 2 * total ends the walk.
    end = 2 * total
    after_enter = child_at(xp.searchsorted(by_parent, node), node, node + total)
    after_leave = child_at(xp.argsort(order) + 1, parent, parent + total)
    after_leave = xp.where(parent == total, parent + total, after_leave)
    following = xp.concat(
        [after_enter, after_leave, xp.full((1,), end, dtype=node.dtype, device=device)]
    )
    remaining = xp.astype(xp.arange(end + 1, device=device) < end, node.dtype)
    reach = 1
    while reach < 2 * size:
        remaining = remaining + xp.take(remaining, following)
        following, reach = xp.take(following, following), 2 * reach

    rooted, time = following[:total] == end, 2 * size - remaining
    enters = xp.where(rooted, time[:total], xp.full_like(node, LIMIT + 1))
    leaves = xp.where(rooted, time[total:end], xp.zeros_like(node))
    shape = (*parents.shape[:-1], size)
    return xp.reshape(enters, shape), xp.reshape(leaves, shape)
