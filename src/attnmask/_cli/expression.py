"""Reads a mask from text. The text is parsed and never run, so it may come from anywhere."""

import ast
import difflib
from typing import Any

import attnmask
from attnmask._masks.mask import Mask

PATTERNS = (
    *("causal", "bidirectional", "sliding_window", "band", "first_keys", "prefix_lm"),
    *("same_chunk", "block_causal", "dilated", "global_tokens", "same_document", "key_padding"),
    *("tree", "neighborhood", "block_diffusion", "from_dense"),
)


def parse_mask(text: str) -> Mask:
    """Patterns with literal arguments, `.at(...)`, `&`, `|`, `~` and parentheses."""
    try:
        return _mask(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:  # the last two: nested too deeply
        reason = getattr(error, "msg", "it is nested too deeply")
        raise ValueError(
            f"cannot read the mask {text[:80]!r}: {reason}. An example: causal() & same_chunk(4)"
        ) from None


def _mask(node: ast.expr) -> Mask:
    match node:
        case ast.BinOp(left, ast.BitAnd(), right):
            return _mask(left) & _mask(right)
        case ast.BinOp(left, ast.BitOr(), right):
            return _mask(left) | _mask(right)
        case ast.UnaryOp(ast.Invert(), operand):
            return ~_mask(operand)
        case ast.Call(ast.Attribute(mask, "at")):
            return _call(_mask(mask).at, node)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("am" | "attnmask"), name)):
            return _call(_pattern(name), node)
        case ast.Name(name) if _pattern(name):
            raise ValueError(f"{name} is a pattern; call it, as in {name}()")
    raise ValueError(
        f"{ast.unparse(node)[:80]!r} is not a mask: write patterns such as causal(), joined by "
        "&, | and ~"
    )


def _pattern(name: str) -> Any:
    if name not in PATTERNS:
        guess = "".join(f"Did you mean {n}? " for n in difflib.get_close_matches(name, PATTERNS, 1))
        raise ValueError(f"unknown pattern {name!r}. {guess}The patterns: {', '.join(PATTERNS)}")
    return getattr(attnmask, name)


def _call(function: Any, call: ast.Call) -> Mask:
    keywords = {keyword.arg or "**": _literal(keyword.value) for keyword in call.keywords}
    mask: Mask = function(*map(_literal, call.args), **keywords)
    return mask


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError(
            "a pattern's arguments must be numbers, strings, None or lists of them, but got "
            f"{ast.unparse(node)[:80]!r}"
        ) from None
