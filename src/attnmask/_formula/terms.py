"""The language that patterns are written in: `Q - 4 < K`, `ids[Q] == ids[K]`.

Comparing two `Vector`s gives a `Rule`, and rules join with `&`, `|` and `~`. Both only record what
was written, as nested tuples:

    side  (axis, steps)   axis is "q", "k", or "" for a value that all tokens share
    step  (name, operand) applied in turn to the positions; see `_layout.vectors`
    node  ("cmp", op, side, side) | ("dense", data, side, side) | ("fn", function, side, side)
          | ("and", node, node) | ("or", node, node) | ("not", node) | ("true",)
"""

import operator
from typing import Any, NoReturn, TypeAlias

from attnmask._formula.leaves import LIMIT, Leaf, whole_number

Step: TypeAlias = tuple[str, Any]
Side: TypeAlias = tuple[str, tuple[Step, ...]]
Node: TypeAlias = tuple[Any, ...]

# The steps whose operand is data, and how many axes that data has when it is batched.
BATCHED_NDIM = {"take": 2, "bucket": 2, "value": 1, "minus": 1, "fits": 1, "rows": 3, "cols": 3}


class Data:
    """An array or int that a pattern depends on. `data[Q]` looks it up by position."""

    def __init__(self, leaf: Leaf, home: str = "", *, per_row: bool = False) -> None:
        self.leaf = leaf
        self.home = home  # the library that it came from, if not NumPy
        self.per_row = per_row

    def __getitem__(self, index: "Vector") -> "Vector":
        if self.per_row or not isinstance(index, Vector):
            raise TypeError("index per_token(...) data with Q, K or an expression of them")
        return index.then("take", self)


class Rule:
    """A condition on a query and a key."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __and__(self, other: "Rule") -> "Rule":
        return Rule(("and", self.node, other.node))

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(("or", self.node, other.node))

    def __invert__(self) -> "Rule":
        return Rule(("not", self.node))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "join comparisons with &, | and ~: write (a <= b) & (b < c), not a <= b < c"
        )


def _number(value: Any, least: int = -(2**63)) -> int:
    """A constant. Any beyond the range of positions acts the same as the end of that range."""
    return max(-LIMIT, min(LIMIT, operator.index(whole_number("a constant", value, least))))


class Vector:
    """One integer per query or per key, computed from its position."""

    def __init__(self, axis: str, steps: tuple[Step, ...] = ()) -> None:
        self.side: Side = (axis, steps)

    def then(self, name: str, operand: Any = 0) -> "Vector":
        return Vector(self.side[0], (*self.side[1], (name, operand)))

    def __add__(self, amount: int) -> "Vector":
        amount = _number(amount)
        return self.then("add", amount) if amount else self

    def __sub__(self, amount: "int | Data") -> "Vector":
        if isinstance(amount, Data) and amount.per_row:
            return self.then("minus", amount)
        return self + -_number(amount)

    def __floordiv__(self, size: int) -> "Vector":
        return self.then("div", _number(size, 1))

    def __mod__(self, size: int) -> "Vector":
        return self.then("mod", _number(size, 1))

    def clip(self, low: int = -LIMIT, high: int = LIMIT) -> "Vector":
        """Limit the values to `low..high`, both included."""
        return self.then("max", _number(low)).then("min", _number(high))

    def within(self, length: int) -> "Vector":
        """The same values, for a pattern that covers exactly `length` tokens."""
        return self.then("within", _number(length, 1))

    def _compare(self, op: str, other: Any) -> Rule:
        if isinstance(other, Data) and other.per_row:
            other = Vector("", (("value", other),))
        elif not isinstance(other, Vector):
            other = Vector("", (("const", _number(other)),))
        return Rule(("cmp", op, self.side, other.side))

    def __le__(self, other: "Vector | Data | int") -> Rule:
        return self._compare("<=", other)

    def __lt__(self, other: "Vector | Data | int") -> Rule:
        return self._compare("<", other)

    def __ge__(self, other: "Vector | Data | int") -> Rule:
        return self._compare(">=", other)

    def __gt__(self, other: "Vector | Data | int") -> Rule:
        return self._compare(">", other)

    def __eq__(self, other: "Vector | Data | int") -> Rule:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: "Vector | Data | int") -> Rule:  # type: ignore[override]
        return ~self._compare("==", other)


Q = Vector("q")
K = Vector("k")
ALWAYS = Rule(("true",))
