"""The patterns that are a rule and little else. To add one, write a function here and export it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from attnmask._arrays import compiling
from attnmask._formula.leaves import whole_number
from attnmask._formula.terms import ALWAYS, Data, K, Q, Rule
from attnmask._masks.define import flags_from, one_of, pattern, per_row, reused, template
from attnmask._masks.mask import Mask

_CAUSAL = pattern("causal", K <= Q)
_BIDIRECTIONAL = pattern("bidirectional", ALWAYS)


def _size(name: str, value: Any, least: int = 1, hint: str = "") -> int:
    return operator.index(whole_number(name, value, least, hint))  # static under a compiler


def causal() -> Mask:
    """Each query sees itself and all earlier keys.

    >>> print(am.causal().show(3))
    # . .
    # # .
    # # #
    """
    return _CAUSAL


def bidirectional() -> Mask:
    """Each query sees every key.

    >>> print(am.bidirectional().show(2, 3))
    # # #
    # # #
    """
    return _BIDIRECTIONAL


@reused
def sliding_window(size: int, *, sinks: int = 0) -> Mask:
    """Causal, over the last `size` keys (the query's own included) and the first `sinks` keys.

    >>> print(am.sliding_window(2, sinks=1).show(5))
    # . . . .
    # # . . .
    # # # . .
    # . # # .
    # . . # #
    """
    size, sinks = (
        _size("size", size, 1, "; it counts the query's own key"),
        _size("sinks", sinks, 0),
    )
    if not sinks:
        return pattern("sliding_window", (K <= Q) & (K > Q - size), size)
    return pattern("sliding_window", (K <= Q) & ((K > Q - size) | (K < sinks)), size, sinks=sinks)


@reused
def band(back: int | None, ahead: int | None) -> Mask:
    """Keys from `back` before the query to `ahead` after it. None is unbounded.

    >>> print(am.band(0, 1).show(3))
    # # .
    . # #
    . . #
    """
    rule, hint = ALWAYS, "; for no bound pass None"
    if back is not None:
        back = _size("back", back, 0, hint)
        rule &= K >= Q - back
    if ahead is not None:
        ahead = _size("ahead", ahead, 0, hint)
        rule &= K <= Q + ahead
    return pattern("band", rule, back, ahead)


def first_keys(n: Any = None, *, flags: Any = None) -> Mask:
    """Every query sees the first `n` keys (one `n`, or one per batch row), or the flagged ones.

    >>> print(am.first_keys(2).show(2, 4))
    # # . .
    # # . .
    """
    if one_of("first_keys", n=n, flags=flags) == "n":
        return _first_keys(per_row(n, "n"))
    return _flagged_keys(flags_from("flags", flags))


_first_keys = template("row")(lambda n: pattern("first_keys", K < n, n))
_flagged_keys = template("token")(lambda x: pattern("first_keys", x[K] == 1, flags=x))


def prefix_lm(n: Any = None, *, flags: Any = None) -> Mask:
    """`causal() | first_keys(n)`: bidirectional over a prefix, causal after it.

    >>> print(am.prefix_lm(2).show(4))
    # # . .
    # # . .
    # # # .
    # # # #
    """
    if one_of("prefix_lm", n=n, flags=flags) == "n":
        return _prefix(per_row(n, "n"))
    return _flagged_prefix(flags_from("flags", flags))


_prefix = template("row")(lambda n: pattern("prefix_lm", (K <= Q) | (K < n), n))
_flagged_prefix = template("token")(lambda x: pattern("prefix_lm", (K <= Q) | (x[K] == 1), flags=x))


@reused
def same_chunk(size: int) -> Mask:
    """Each query sees the whole of its own chunk of `size` tokens.

    >>> print(am.same_chunk(2).show(3))
    # # .
    # # .
    . . #
    """
    size = _size("size", size)
    return pattern("same_chunk", Q // size == K // size, size)


@reused
def block_causal(size: int) -> Mask:
    """Each query sees the whole of its own block of `size` tokens, and all earlier blocks.

    >>> print(am.block_causal(2).show(3))
    # # .
    # # .
    # # #
    """
    size = _size("size", size)
    return pattern("block_causal", K // size <= Q // size, size)


@reused
def dilated(step: int) -> Mask:
    """Keys a multiple of `step` away from the query, on either side.

    >>> print(am.dilated(2).show(3))
    # . #
    . # .
    # . #
    """
    step = _size("step", step)
    return pattern("dilated", Q % step == K % step, step)


def global_tokens(flags: Any) -> Mask:
    """Flagged tokens see every key, and every query sees them.

    >>> print(am.global_tokens([0, 1, 0]).show(3))
    . # .
    # # #
    . # .
    """
    return _global(flags_from("flags", flags))


_global = template("token")(lambda x: pattern("global_tokens", (x[Q] == 1) | (x[K] == 1), x))


def key_padding(valid: Any = None, *, lengths: Any = None, side: str = "right") -> Mask:
    """Only valid keys are visible, and no later `|` or `~` reveals the others.

    >>> print((am.causal() & am.key_padding([0, 1, 1])).show(3))
    . . .
    . # .
    . # #

    `valid` is bool or 0/1 per token, as tokenizers return. Or give `lengths`, one per batch row,
    with the `side` that the padding is on: "left" keeps the last `lengths` of the `kv_len` keys.
    """
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", got {side!r}')
    if one_of("key_padding", valid=valid, lengths=lengths) == "valid":
        return _valid_keys(flags_from("valid", valid))
    return (_first_keys_valid if side == "right" else _last_keys_valid)(per_row(lengths, "lengths"))


@template("token")
def _valid_keys(valid: Data) -> Mask:
    return pattern("key_padding", ALWAYS, valid, keeps=valid[K] == 1)


@template("row")
def _first_keys_valid(lengths: Data) -> Mask:
    return pattern("key_padding", ALWAYS, keeps=K.then("fits", lengths) < lengths, lengths=lengths)


@template("row")
def _last_keys_valid(lengths: Data) -> Mask:
    keeps = K.then("fits", lengths).then("from_end") < lengths
    return pattern("key_padding", ALWAYS, keeps=keeps, lengths=lengths, side="left")


@reused
def neighborhood(grid: int | Sequence[int], kernel: int | Sequence[int]) -> Mask:
    """A window of shape `kernel` on a row-major `grid`, shifted inward at the edges (NATTEN).

    >>> print(am.neighborhood((4,), (3,)).show(4))
    # # # .
    # # # .
    . # # #
    . # # #

    One `kernel` size serves every axis. An even size reaches one further back than ahead.
    """
    sizes = tuple([_size("grid", n) for n in (grid if isinstance(grid, Sequence) else [grid])])
    given = kernel if isinstance(kernel, Sequence) else [kernel] * len(sizes)
    widths = tuple([_size("kernel", n) for n in given])
    if not sizes or len(widths) != len(sizes) or any(map(operator.gt, widths, sizes)):
        raise ValueError(
            f"kernel needs one size for each axis of grid, and none larger: got {widths} on {sizes}"
        )
    rule, stride = ALWAYS, math.prod(sizes)
    query, key = Q.within(stride), K.within(stride)
    for size, width in zip(sizes, widths, strict=True):
        stride //= size
        start = (query // stride % size - width // 2).clip(0, size - width)
        rule &= (key // stride % size >= start) & (key // stride % size < start + width)
    return pattern("neighborhood", rule, sizes, widths)


@reused
def block_diffusion(length: int, block: int) -> Mask:
    """A noised copy of `length` tokens, then the clean copy, in blocks of `block` tokens.

    >>> print(am.block_diffusion(2, 1).show(4))
    # . . .
    . # # .
    . . # .
    . . # #

    A noised token sees its own noised block and earlier clean blocks. A clean token sees its own
    clean block and earlier ones.
    """
    length, block = _size("length", length), _size("block", block)
    q, k = Q.within(2 * length) % length // block, K.within(2 * length) % length // block
    noised = (Q < length) & (((K < length) & (k == q)) | ((K >= length) & (k < q)))
    clean = (Q >= length) & (K >= length) & (k <= q)
    return pattern("block_diffusion", noised | clean, length, block)


class _Named:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


def from_function(fn: Callable[[Any, Any], Any]) -> Mask:
    """A mask from `fn(q, k)`, which gets broadcastable integer arrays and returns bools.

    >>> print(am.from_function(lambda q, k: q + k == 2).show(3))
    . . #
    . # .
    # . .

    The arrays belong to the backend of the operation. A function says nothing about whole tiles, so
    no work is skipped for it: combine it with a pattern, or write the rule with `pattern`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}; for arrays use from_dense")
    name = _Named(getattr(fn, "__name__", type(fn).__name__))
    if not compiling() and type(fn).__hash__ is None:  # a formula is hashed; dataclasses are not
        fn = functools.partial(fn)
    return pattern("from_function", Rule(("fn", fn, Q.side, K.side)), name)
