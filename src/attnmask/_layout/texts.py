"""Which tokens make up one text: what is left of a mask without its windows and other sparsity."""

from typing import Any

from attnmask._arrays import memoized
from attnmask._formula.formula import Atom, Formula, band_of, terms_of
from attnmask._formula.leaves import LIMIT


def _separates(atom: Atom) -> bool:
    """Whether a pattern is a tree, or asks the query and the key to share a value of its data."""
    terms = [term for term in terms_of(atom.rule) if term[0] == "cmp" and term[1] == "=="]
    shared = [a[1] for _, _, a, b in terms if a[0] != b[0] and a[1] == b[1]]
    return atom.name == "tree" or any(op in ("take", "bucket") for s in shared for op, _ in s)


def _picks_keys(atom: Atom) -> bool:
    """Whether a pattern says no more than which keys, or which earlier keys, are visible."""
    axes = [side[0] for term in terms_of(atom.rule) for side in term[2:]]
    return "q" not in axes or band_of(atom.rule) == (-LIMIT, 0)


@memoized
def _reduce(program: tuple[Any, ...], prefixes: bool) -> tuple[Any, ...]:
    kept: list[Any] = []  # item by item, so that every pattern keeps its leaves
    stack: list[tuple[int, bool, bool]] = []  # an operand's start, `_separates` and `_picks_keys`
    for index, item in enumerate(program):
        if not isinstance(item, str):
            separates = _separates(item)
            kept.append(item if separates else item._replace(rule=("true",)))
            stack.append((index, separates, _picks_keys(item)))
        elif item == "~":
            kept.append(None)
        else:
            b, a = stack.pop(), stack.pop()
            union = prefixes and item[-1] == "|" and (a[1] or b[1]) and any(a[1:]) and any(b[1:])
            if union and not (a[1] and b[1]):
                start, stop = (b[0], index) if a[1] else (a[0], b[0])
                kept[start:stop] = program[start:stop]
            kept.append("|" if union else "&")
            stack.append((a[0], a[1] or b[1], a[2] and b[2]))
    return tuple([item for item in kept if item is not None])


def same_text(formula: Formula, *, prefixes: bool) -> Formula:
    """A formula over the same leaves that keeps only padding, documents and trees.

    With `prefixes`, keys that `|` shows to every document count as a part of each.
    """
    return formula._replace(program=_reduce(formula.program, prefixes), band=None)
