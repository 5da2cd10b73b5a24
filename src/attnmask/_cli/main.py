"""Arguments, output and exit codes."""

import argparse
import contextlib
import importlib
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from attnmask._cli.expression import parse_mask
from attnmask._masks.mask import Mask, place
from attnmask._masks.notebook import USUAL_TOKENS, fitting_size

EXIT_CODES = {"ok": 0, "leak": 1, "inconclusive": 2, "error": 2}


def main(argv: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(argv)
    try:
        return EXIT_CODES[given.run(given)]
    except BrokenPipeError:  # piped into `head`
        return EXIT_CODES["error"]
    except (Exception, SystemExit) as error:  # neither may pass for the code of "ok" or "leak"
        message = f"{type(error).__name__}: {error}"
        if given.traceback:
            traceback.print_exc()
        print(f"attnmask: {message}", file=sys.stderr)
        if given.json:
            print(json.dumps({"ok": False, "verdict": "error", "leaks": [], "cause": message}))
        return EXIT_CODES["error"]


def _show(given: argparse.Namespace) -> str:
    mask = parse_mask(given.mask)
    q_len, kv_len = (given.q_len, given.kv_len) if given.q_len else _usual_size(mask)
    if given.plot:
        _plotting(given.plot).mask(mask, q_len, kv_len).savefig(given.plot)
    else:
        print(mask.show(q_len, kv_len))
    return "ok"


def _usual_size(mask: Mask) -> tuple[int, int]:
    try:
        place(mask, USUAL_TOKENS)
    except ValueError:  # its data or its positions have another length
        return fitting_size(mask)
    return USUAL_TOKENS, USUAL_TOKENS


def _check(given: argparse.Namespace) -> str:
    from attnmask._check.api import check_causal, check_mask  # which `show` need not wait for
    from attnmask._cli.models import load

    if given.layers and given.mask is None:
        raise ValueError("--layers says how often a --mask is applied; give one")
    mask = None if given.mask is None else parse_mask(given.mask)
    plot = given.plot and _plotting(given.plot)
    with contextlib.redirect_stdout(sys.stderr):  # what a model prints must not spoil the JSON
        model, x, options = load(given)
        for name in ("vocab_size", "budget", "exhaustive", "seed"):
            if value := getattr(given, name):
                options[name] = value
        if mask is None:
            report = check_causal(model, x, **options)
        else:
            report = check_mask(model, x, mask, given.layers, **options)
    if plot:
        plot.report(report).savefig(given.plot)
    print(json.dumps(report.to_dict()) if given.json else report)
    return report.verdict


def _plotting(file: Path) -> Any:
    """`attnmask.plot`, after the checks that should not wait for a long run to end."""
    if not file.parent.is_dir():
        raise FileNotFoundError(f"--plot: there is no folder {file.parent}")
    plot = importlib.import_module("attnmask.plot")
    formats = sys.modules["matplotlib.backend_bases"].FigureCanvasBase.get_supported_filetypes()
    if file.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot: {file.name} must end in a format such as .png, .svg or .pdf")
    return plot


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but got {text}")
        return int(text)

    return integer


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slower to import than all of attnmask

        print(version("attnmask"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("attnmask", description="Draw masks, and find leaks.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--plot", type=Path, metavar="FILE", help="save a picture: png, svg or pdf")
    common.add_argument("--traceback", action="store_true", help="show where an error came from")
    count = _at_least(1)

    show = commands.add_parser("show", parents=[common], help="print a mask as a grid")
    show.set_defaults(run=_show, json=False)
    show.add_argument("mask", help='an expression such as "causal() & same_chunk(4)"')
    show.add_argument(
        "q_len", type=count, nargs="?", help="queries (default: 16, or as the data says)"
    )
    show.add_argument("kv_len", type=count, nargs="?", help="keys (default: as many)")

    check = commands.add_parser(
        "check",
        parents=[common],
        help="find out whether a model sees tokens that it should not",
        epilog="Exit code: 0 ok, 1 leak, 2 could not check.",
    )
    check.set_defaults(run=_check)
    add = check.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a transformers name or folder; or module:factory or file.py:factory, where "
        "factory() returns model, (model, x) or (model, x, options)",
    )
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--mask", help="the mask to hold the model to (default: causal)")
    add("--layers", type=count, help="how many layers apply the mask")
    add("--train", action="store_true", help="put the model in train mode first")
    add("--length", type=count, default=32, help="tokens in the random input (default 32)")
    add("--batch", type=count, default=2, help="rows in the random input (default 2)")
    add("--width", type=count, help="feed floats with this many features, not token ids")
    add("--vocab-size", type=_at_least(2), help="draw ids below this (default: the embedding's)")
    add("--budget", type=_at_least(3), help="forward passes to spend")
    add("--exhaustive", action="store_true", help="measure every key, for a full picture")
    add("--seed", type=_at_least(0), default=0, help="for the random tokens")
    return parser
