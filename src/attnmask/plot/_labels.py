"""Text from outside, such as tokens and module names, made safe for matplotlib to print."""

from collections.abc import Iterable
from typing import Any

from matplotlib import font_manager, rcParams

from attnmask._arrays import library_of, to_host

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_LABEL_LENGTH = 20


def plain(texts: Iterable[Any], most: int = _LABEL_LENGTH) -> list[str]:
    """One short line each. Control characters, and those that no font has, become escapes."""
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        for family in rcParams["font.family"]
    ]

    def printable(character: str) -> str:
        if character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts):
            return character
        return ascii(character)[1:-1]

    lines = ["".join(map(printable, str(text)[: most + 1])) for text in texts]
    return [line if len(line) <= most else line[: most - 3] + "..." for line in lines]


def read_tokens(name: str, tokens: Any, length: int, row: int) -> list[Any] | None:
    """One label per token, from a sequence or array that may have a batch axis."""
    if tokens is None:
        return None
    given = to_host(tokens).tolist() if library_of(tokens) else tokens
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list or array of labels, got {type(given).__name__}")
    labels: list[Any] = list(given)
    if labels and (isinstance(labels[0], list | tuple) or getattr(labels[0], "ndim", 0) > 0):
        if 1 < len(labels) <= row:
            raise ValueError(f"{name} has {len(labels)} rows but batch row {row} is drawn")
        return read_tokens(name, labels[row % len(labels)], length, 0)
    if len(labels) != length:
        raise ValueError(f"{name} has {len(labels)} labels for {length} tokens; give one for each")
    return labels


def axis_labels(
    tokens: Any, q_tokens: Any, shape: tuple[int, int], row: int
) -> tuple[list[Any] | None, list[Any] | None]:
    """The labels of the queries and of the keys. A square picture shares `tokens`."""
    keys = read_tokens("tokens", tokens, shape[1], row)
    if q_tokens is None and shape[0] == shape[1]:
        return keys, keys
    return read_tokens("q_tokens", q_tokens, shape[0], row), keys
