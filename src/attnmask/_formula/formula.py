"""A formula: the static, hashable half of a mask.

Its program is flat postfix, so thousands of patterns need no recursion. Each `Atom` numbers its own
leaves from 0, and a mask's leaves are the two of its placement followed by each atom's in turn.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from attnmask._formula.leaves import LIMIT, Leaf, same_leaf
from attnmask._formula.terms import BATCHED_NDIM, Data, Node, Side

MAX_LENGTH = 20_000  # patterns and operators in one mask

Band: TypeAlias = tuple[int, int]
Leaves: TypeAlias = tuple[Leaf, ...]


class Atom(NamedTuple):
    """One pattern."""

    name: str
    text: str  # its repr, with {0} for its first leaf
    rule: Node
    keeps: Node | None  # keys that fail this stay hidden whatever else the formula says
    leaves: int


class Formula(NamedTuple):
    """Atoms and operators in postfix order. "r&" and "r|" have their operands swapped."""

    program: tuple[Any, ...]
    band: Band | None  # set if the mask is exactly `low <= k - q <= high`
    placement: str = ""  # "", "offset", "end" or "positions"
    home: str = ""  # the library that its data came from, if not NumPy
    tree: bool = False
    distance: bool = False


def from_rule(
    name: str, text: str, rule: Node, keeps: Node | None, shown: list[Data]
) -> tuple[Formula, Leaves]:
    """The formula of one pattern. `shown` is the data that `text` mentions, in order."""
    data = list(shown)
    rule = _number_data(rule, data)
    keeps = None if keeps is None else _number_data(keeps, data)
    homes = [item.home for item in data if item.home]
    formula = Formula(
        (Atom(name, text, rule, keeps, len(data)),),
        None if data or keeps else band_of(rule),
        home=homes[0] if homes else "",
        tree=name == "tree",
        distance=any(_measures_distance(term) for term in terms_of(rule)),
    )
    return formula, (None, None, *[item.leaf for item in data])


def terms_of(node: Node) -> Iterator[Node]:
    """The comparisons, arrays and functions in a rule."""
    if node[0] in ("and", "or", "not"):
        for child in node[1:]:
            yield from terms_of(child)
    elif node[0] != "true":
        yield node


def _number_data(node: Node, data: list[Data]) -> Node:
    """Replace each `Data` in a rule by its index in `data`, which grows as needed."""

    def index(item: Any) -> Any:
        if not isinstance(item, Data):
            return item
        for i, known in enumerate(data):
            if known is item:
                return i
        data.append(item)
        return len(data) - 1

    if node[0] in ("and", "or", "not", "true"):
        return (node[0], *[_number_data(child, data) for child in node[1:]])
    sides = [(axis, tuple([(op, index(x)) for op, x in steps])) for axis, steps in node[2:]]
    return (node[0], index(node[1]), *sides)


def _measures_distance(term: Node) -> bool:
    if term[0] != "cmp" or {term[2][0], term[3][0]} != {"q", "k"}:
        return False
    steps = term[2][1] + term[3][1]
    return len(steps) > 0 and not any(op in BATCHED_NDIM for op, _ in steps)


def _shift(side: Side) -> int | None:
    return sum(x for _, x in side[1]) if all(op == "add" for op, _ in side[1]) else None


def band_of(node: Node) -> Band | None:
    """The diagonals that a rule keeps, if it is a conjunction of bounds on `k - q`."""
    if node[0] == "true":
        return (-LIMIT, LIMIT)
    if node[0] == "and":
        return intersect(band_of(node[1]), band_of(node[2]))
    if node[0] != "cmp" or {node[2][0], node[3][0]} != {"q", "k"}:
        return None
    left, right = _shift(node[2]), _shift(node[3])
    if left is None or right is None:
        return None
    gap = right - left  # the term is: left position - right position <op> gap
    low = {">=": gap, ">": gap + 1, "==": gap}.get(node[1], -LIMIT)
    high = {"<=": gap, "<": gap - 1, "==": gap}.get(node[1], LIMIT)
    return (low, high) if node[2][0] == "k" else (-high, -low)


def intersect(a: Band | None, b: Band | None) -> Band | None:
    """The diagonals that two bands share, if they share any."""
    if a is None or b is None:
        return None
    low, high = max(a[0], b[0]), min(a[1], b[1])
    return (low, high) if low <= high else None


def _checked(program: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(program) > MAX_LENGTH:
        raise ValueError(
            f"a mask holds at most {MAX_LENGTH} patterns and operators; describe this one with "
            "per-token data (same_document, global_tokens) or with from_dense"
        )
    return program


def negate(a: Formula) -> Formula:
    """The formula of `~a`."""
    return Formula(_checked(a.program + ("~",)), None, *a[2:])  # noqa: RUF005 (traces in one step)


def join(
    op: str, a: Formula, a_leaves: Leaves, b: Formula, b_leaves: Leaves
) -> tuple[Formula, Leaves]:
    """The formula and leaves of `a & b` or `a | b`."""
    if (a.tree and b.distance) or (b.tree and a.distance):
        raise ValueError(
            "tree() cannot be combined with a pattern that measures distance (a window, chunks, "
            "dilation): a node's slot is not its depth. Give a rule by depth through from_dense"
        )
    placement, places = merge_placements(a.placement, a_leaves[:2], b.placement, b_leaves[:2])
    band = intersect(a.band, b.band) if op == "&" else None
    if len(b.program) > len(a.program):  # longer first, so that evaluation needs a shallow stack
        a, a_leaves, b, b_leaves, op = b, b_leaves, a, a_leaves, "r" + op
    program = _checked(a.program + b.program + (op,))
    traits = (a.home or b.home, a.tree or b.tree, a.distance or b.distance)
    return Formula(program, band, placement, *traits), places + a_leaves[2:] + b_leaves[2:]


def merge_placements(a: str, a_places: Leaves, b: str, b_places: Leaves) -> tuple[str, Leaves]:
    """The one placement of an expression that was given two, either of which may be absent."""
    if not a:
        return b, b_places
    if b and not (a == b and all(same_leaf(x, y) for x, y in zip(a_places, b_places, strict=True))):
        raise ValueError(
            "this mask already has a different placement (or a traced or GPU one, which cannot be "
            "compared). It belongs to the whole expression: combine first, then call .at once"
        )
    return a, a_places
