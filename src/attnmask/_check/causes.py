"""Names the likely cause of a leak from its shape."""

import numpy as np

from attnmask._check.plan import token
from attnmask._check.reach import Flags, Reach
from attnmask._check.survey import Column

ROWS = (
    "information flows across rows of the batch. Look for batch-first data in a time-first layer "
    "(batch_first=False), statistics over the batch, or an expert capacity that rows share."
)
PADDING = (
    "padding is visible. Pass the padding mask to every layer and check its polarity. If the model "
    "finds padding by its token id, pass keep=[that id]."
)
DOCUMENTS = (
    "information flows across documents. The document mask is missing from a layer, or a recurrent "
    "state or convolution runs on past the boundary. If the model finds boundaries by a token id, "
    "pass keep=[that id]."
)
PAST = (
    "queries see earlier tokens that the mask hides, as if only a plain causal mask were applied."
)
WINDOW = (
    "queries see further back than the mask reaches. The window is too wide (libraries disagree by "
    "one), some layer has no window, or the model has more layers than layers= says."
)
INVERTED = (
    "the mask is inverted or transposed: queries see the future and not the past. True means "
    "hidden in nn.MultiheadAttention and visible in scaled_dot_product_attention."
)
NO_MASK = (
    "no mask takes effect, since every query sees the future. The mask or its causal flag was "
    "dropped, it is applied after the softmax, or a layer takes statistics over time."
)
OFF_BY_ONE = (
    "off by one: each query sees the next token. Check the mask's diagonal, and pad convolutions "
    "on the left only."
)
AHEAD = (
    "each query sees {} tokens ahead. A mask that is off by one gains a token with each layer, and "
    "a centred convolution half its kernel."
)
CHUNKS = "tokens see each other inside chunks{}. Mask within each chunk as well as between chunks."
PREFIX = (
    "the first tokens see each other, and later ones are masked. Look for a bidirectional prefix "
    "or first chunk that is longer than the mask allows."
)
SINGLE = "a single pair leaks, and its neighbours do not. Look for a wrong cell or index."
IRREGULAR = (
    "the leak follows no fixed pattern, so it may depend on the values. Look for routing, top-k, "
    "sorting or scaling over the whole sequence."
)
LARGE = (
    "only large values (about {:,.0f} times the input's) trigger it. Look for a fill such as -1e4 "
    "where -inf belongs, or a scale or maximum taken over the whole sequence."
)


def likely_cause(columns: list[Column], reach: Reach, gain: float) -> str:
    row = columns[0].row
    causes = []
    if any(column.leaked[row].any() for column in columns):
        causes.append(_within_row(columns, reach, row))
    if any(np.delete(column.leaked, row, 0).any() for column in columns):
        causes.append(ROWS)
    if gain > 1:
        causes = [LARGE.format(gain), *(c for c in causes if c not in (NO_MASK, IRREGULAR))]
    return " Also, ".join(causes)


def _within_row(columns: list[Column], reach: Reach, row: int) -> str:
    leaking = [column for column in columns if column.leaked[row].any()]
    if all(reach.padding[row, column.key] for column in leaking):
        return PADDING
    kin = {column.key: _same_document(reach, row, column.key) for column in columns}
    if not any((column.leaked[row] & kin[column.key]).any() for column in leaking):
        return DOCUMENTS
    if len(leaking) == 1 < len(columns) and leaking[0].leaked[row].sum() == 1:
        return SINGLE
    ahead = {column.key: (column.leaked[row] & kin[column.key])[: column.key] for column in columns}
    if not any(queries.any() for queries in ahead.values()):
        return PAST if reach.closed else WINDOW
    allowed = {c.key: (~c.forbidden[row] | ~kin[c.key])[: c.key] for c in columns}
    if all((ahead[key] | allowed[key]).mean() >= 0.9 for key in ahead if key):
        # An inverted mask leaves the last query no key, and a finite fill then shows it all.
        later = [c.size[row, c.key + 1 : -1][~c.forbidden[row, c.key + 1 : -1]] for c in columns]
        is_inverted = any(map(len, later)) and not any(sizes.any() for sizes in later)
        return INVERTED if is_inverted else NO_MASK
    return _local(ahead, allowed, reach.judged.shape[1])


def _same_document(reach: Reach, row: int, key: int) -> Flags:
    """The tokens that the mask links to `key` by any chain of steps, in either direction."""
    linked, count = token(reach, row, key), 0
    while count < (count := int(linked.sum())):
        linked |= ~reach.hidden_from(linked)
        linked |= reach.judged & ~reach.blind_to(linked)
    return np.asarray(linked[row])


def _local(ahead: dict[int, Flags], allowed: dict[int, Flags], length: int) -> str:
    """A leak into the tokens just before each key: a fixed number, or back to a chunk's start."""

    def fits(first_query: dict[int, int]) -> bool:
        return all(
            np.array_equal(ahead[key], (np.arange(key) >= first) & ~allowed[key])
            for key, first in first_query.items()
        )

    distance = max(key - int(queries.argmax()) for key, queries in ahead.items() if queries.any())
    if fits({key: key - distance for key in ahead}):
        return OFF_BY_ONE if distance == 1 else AHEAD.format(distance)
    last = max(key for key, queries in ahead.items() if queries.any())
    if last < max(ahead) and fits({key: key * (key > last) for key in ahead}):
        return PREFIX
    if sizes := [n for n in range(2, min(length, 4097)) if fits({k: k - k % n for k in ahead})]:
        return CHUNKS.format(f" of {' or '.join(map(str, sizes))}" * (len(sizes) <= 3))
    return IRREGULAR
