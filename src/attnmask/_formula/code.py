"""A formula lowered to one flat list of instructions, and the loop that runs it in any logic."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from attnmask._arrays import memoized
from attnmask._formula.formula import Atom
from attnmask._formula.terms import BATCHED_NDIM, Node, Side, Step

T = TypeVar("T")
Instructions: TypeAlias = tuple[Any, ...]


class Demand(NamedTuple):
    """A step that needs its input, side `source`, to lie within its data."""

    pattern: str
    source: int
    step: Step


class _Writer:
    def __init__(self) -> None:
        self.sides: dict[Side, int] = {}
        self.demands: dict[tuple[int, Step], str] = {}
        self.batched: dict[int, int] = {}

    def index(self, side: Side) -> int:
        return self.sides.setdefault(side, len(self.sides))

    def side(self, side: Side, atom: Atom, first_leaf: int) -> int:
        steps: tuple[Step, ...] = ()
        for op, operand in side[1]:
            if op in BATCHED_NDIM:
                operand += first_leaf
                self.batched[operand] = BATCHED_NDIM[op]
            if op in ("take", "rows", "cols", "within", "fits", "from_end"):
                self.demands[self.index((side[0], steps)), (op, operand)] = atom.name
            steps += ((op, operand),)
        return self.index((side[0], steps))

    def rule(self, node: Node, atom: Atom, first_leaf: int) -> list[Any]:
        if node[0] in ("and", "or", "not", "true"):
            return [*[i for child in node[1:] for i in self.rule(child, atom, first_leaf)], node[0]]
        what = node[1] + first_leaf if node[0] == "dense" else node[1]
        return [(node[0], what, *[self.side(side, atom, first_leaf) for side in node[2:]])]

    def guards(self) -> list[Any]:
        zero = self.index(("", (("const", 0),)))
        terms = [("cmp", ">=", self.index(("k", ())), zero)]
        for source, step in self.demands:
            if step[0] not in ("fits", "from_end"):
                extent = self.index(("", (("extent", step),)))
                terms += [("cmp", ">=", source, zero), ("cmp", "<", source, extent)]
        return [i for term in dict.fromkeys(terms) for i in (term, "and")]


class Code:
    """Postfix instructions: "and", "or", "not", "true", and terms `(kind, what, side, side)`.

    It hashes by identity, which makes it a far cheaper cache key than its program.
    """

    sides: tuple[Side, ...]  # with indices into the mask's leaves
    body: Instructions
    guarded: Instructions  # the body, also hiding negative keys and what the data does not cover
    demands: tuple[Demand, ...]
    batched: tuple[tuple[int, int], ...]  # a leaf, and its number of axes when it has a batch
    relates: bool  # whether it matters where the queries sit
    functions: bool

    def __init__(self, program: tuple[Any, ...]) -> None:
        writer = _Writer()
        body: list[Any] = []
        keeps: list[Any] = []
        first_leaf = 2
        for item in program:
            if isinstance(item, str):
                body.append({"&": "and", "|": "or", "~": "not"}[item[-1]])
                continue
            body += writer.rule(item.rule, item, first_leaf)
            if item.keeps is not None:
                keeps += [*writer.rule(item.keeps, item, first_leaf), "and"]
            first_leaf += item.leaves
        self.body, self.guarded = tuple(body + keeps), tuple(body + keeps + writer.guards())
        self.sides = sides = tuple(writer.sides)
        self.demands = tuple([Demand(name, *key) for key, name in writer.demands.items()])
        self.batched = tuple(writer.batched.items())
        terms = [term for term in body if not isinstance(term, str)]
        # An array with a row for each query says by itself where they sit.
        self.relates = any(
            t[0] != "dense" and "q" in (sides[t[2]][0], sides[t[3]][0]) for t in terms
        )
        self.functions = any(term[0] == "fn" for term in terms)


@memoized
def lower(program: tuple[Any, ...]) -> Code:
    """The code of a formula's program."""
    return Code(program)


def run(
    code: Instructions,
    term: Callable[..., T],
    true: T,
    both: Callable[[T, T], T],
    either: Callable[[T, T], T],
    negate: Callable[[T], T],
) -> T:
    """Evaluate instructions: over booleans for cells, three values for tiles, text for kernels."""
    stack: list[T] = []
    for instruction in code:
        if not isinstance(instruction, str):
            stack.append(term(*instruction))
        elif instruction == "true":
            stack.append(true)
        elif instruction == "not":
            stack.append(negate(stack.pop()))
        else:
            right, left = stack.pop(), stack.pop()
            if instruction == "or":
                stack.append(either(left, right))
            else:
                stack.append(
                    right if left is true else left if right is true else both(left, right)
                )
    return stack[0]


def conjuncts(code: Instructions) -> list[Instructions]:
    """The conditions that "and" joins at the top level."""
    none: list[Instructions] = []
    return run(
        code,
        lambda *term: [(term,)],
        none,
        lambda a, b: a + b,
        lambda a, b: [(*(joined(a) or ["true"]), *(joined(b) or ["true"]), "or")],
        lambda a: [(*(joined(a) or ["true"]), "not")],
    )


def joined(parts: list[Instructions]) -> Instructions:
    """The code for all of `parts` together; empty if there are none."""
    return (*parts[0], *[i for part in parts[1:] for i in (*part, "and")]) if parts else ()
