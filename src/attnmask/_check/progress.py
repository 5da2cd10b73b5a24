"""A progress bar for runs that take a while, drawn only on a terminal."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
DELAY = 1.0  # seconds before the bar appears
INTERVAL = 0.1
WIDTH = 24


def tracked(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield `items`; the bar is erased when the loop ends, however it ends."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield from items
        return
    start = time.monotonic()
    due, line = start + DELAY, ""
    try:
        for done, item in enumerate(items):
            if done and (now := time.monotonic()) >= due:
                bar = "#" * (WIDTH * done // len(items))
                left = (now - start) * (len(items) - done) / done
                line = f"{label} [{bar:<{WIDTH}}] {done}/{len(items)}, {left:.0f} s left"
                line, due = line.ljust(72), now + INTERVAL
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
