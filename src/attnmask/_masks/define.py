"""The tools that patterns are defined with, here and in users' code."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from attnmask._arrays import Array, kind_in, library_of, memoized
from attnmask._formula.formula import Formula, from_rule
from attnmask._formula.leaves import (
    freeze,
    in_range,
    read_array,
    read_integers,
    row_leaf,
    with_axes,
)
from attnmask._formula.terms import Data, Rule
from attnmask._masks.mask import Mask, pack, unpack

TOKENS = "(tokens,) or (batch, tokens)"
P = ParamSpec("P")


def pattern(name: str, rule: Rule, /, *args: Any, keeps: Rule | None = None, **kwargs: Any) -> Mask:
    """Make a mask from a rule over `Q` and `K`. It gets every fast path and exporter.

    >>> def summary_keys(stride):
    ...     return am.pattern("summary_keys", am.K % stride == stride - 1, stride)
    >>> summary_keys(2)
    summary_keys(2)
    >>> print(summary_keys(2).show(2, 4))
    . # . #
    . # . #

    `name`, `args` and `kwargs` make up the repr. Keys that fail the rule `keeps` stay hidden
    whatever the mask is combined with.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must compare Q and K, as in Q >= K; got {type(rule).__name__}")
    shown: list[Data] = []
    words = []
    for label, value in [*[("", x) for x in args], *[(f"{k}=", x) for k, x in kwargs.items()]]:
        if isinstance(value, Data):
            words.append(label + "{" + str(len(shown)) + "}")
            shown.append(value)
        else:
            words.append(label + repr(value).replace("{", "{{").replace("}", "}}"))
    text = f"{name}({', '.join(words)})"
    return pack(*from_rule(name, text, rule.node, None if keeps is None else keeps.node, shown))


def reused(constructor: Callable[P, Mask]) -> Callable[P, Mask]:
    """Keep the masks that a constructor makes from plain ints, which models ask for every step."""
    remembered = memoized(constructor)

    @functools.wraps(constructor)
    def call(*args: P.args, **kwargs: P.kwargs) -> Mask:
        for value in (*args, *kwargs.values()):
            if type(value) is not int and value is not None and not _ints(value):
                return constructor(*args, **kwargs)
        return remembered(*args, **kwargs)

    return call


def _ints(value: Any) -> bool:
    return type(value) is tuple and all(type(item) is int for item in value)


def template(*kinds: str) -> Callable[[Callable[..., Mask]], Callable[..., Mask]]:
    """Write a pattern's rule once, at import, for data of these `kinds`: "token" or "row"."""

    def decorate(write: Callable[..., Mask]) -> Callable[..., Mask]:
        slots = [Data(i, per_row=kind == "row") for i, kind in enumerate(kinds)]
        formula, (_, _, *order) = unpack(write(*slots))

        def fill(*data: Data) -> Mask:
            home = max([item.home for item in data])
            own = Formula(formula.program, None, "", home, formula.tree, formula.distance)
            return pack(own, (None, None, *[data[i].leaf for i in order]))

        return fill

    return decorate


def data_from(array: Array, source: Any = None, *, per_row: bool = False) -> Data:
    """Checked or derived values as a pattern's data. `source` is what the user passed."""
    library = library_of(source)
    home = "" if library in ("numpy", "dask") else library
    return Data(freeze(array), home, per_row=per_row)


def per_token(values: Any, name: str = "values") -> Data:
    """Integers, `(tokens,)` or `(batch, tokens)`, that a rule reads as `data[Q]` and `data[K]`.

    >>> rank = am.per_token([2, 0, 1])
    >>> print(am.pattern("by_rank", rank[am.K] <= rank[am.Q], rank).show(3))
    # # #
    . # .
    . # #
    """
    return data_from(in_range(name, read_integers(name, values, (1, 2), TOKENS)), values)


def per_row(value: Any, name: str = "value") -> Data:
    """A count or position, one or `(batch,)`, that a rule compares with or subtracts.

    >>> print(am.pattern("from_key", am.K >= am.per_row(1)).show(1, 3))
    . # #

    Unlike a plain int in a rule, it can change without a new trace under a compiler.
    """
    library = library_of(value)
    return Data(row_leaf(name, value), "" if library == "numpy" else library, per_row=True)


def flags_from(name: str, flags: Any) -> Data:
    """Per-token bools or 0/1 integers, as data that is 1 where set."""
    array = read_array(name, flags)
    kind = kind_in(array)
    if kind not in ("bool", "integral"):
        raise TypeError(
            f"{name} must be bool or 0/1 integers, got {array.dtype}. For an additive mask (0 and "
            '-inf) pass `array == 0` or use from_dense(convention="additive"); for 0.0 and 1.0, '
            "pass `array == 1`"
        )
    with_axes(name, array, (1, 2), TOKENS)
    if kind == "integral" and isinstance(array, np.ndarray) and np.count_nonzero(array >> 1):
        raise ValueError(
            f"{name} must hold only 0 and 1, got values from {array.min()} to {array.max()}. "
            "Compare it first (`ids != pad_id`, or `array == 0` for an additive mask), or pass "
            "lengths by keyword"
        )
    return data_from(array, flags)


def one_of(function: str, **given: Any) -> str:
    """The name of the one argument that is not None."""
    names = [name for name, value in given.items() if value is not None]
    if len(names) != 1:
        got = " and ".join(names) or "none"
        raise TypeError(f"{function} takes exactly one of {', '.join(given)}; got {got}")
    return names[0]
