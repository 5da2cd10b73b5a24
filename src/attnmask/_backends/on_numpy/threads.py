"""Threads for NumPy, which releases the GIL. They last for one call, so a fork finds none."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_CELLS_PER_THREAD = 1 << 21
_MOST = 8  # beyond this, memory and the GIL are the limit
_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def thread_count(cells: int) -> int:
    """How many threads this much work deserves, within the limits that the user has set."""
    wanted = min(cells // _CELLS_PER_THREAD, _MOST)
    if wanted < 2:
        return 1
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    settings = (os.environ.get(name, "").partition(",")[0].strip() for name in _LIMITS)
    limits += [int(setting) for setting in settings if setting.isdecimal()]
    return max(1, min(wanted, *limits))


def share(work: Callable[[Sequence[T]], None], items: Sequence[T], threads: int) -> None:
    """Call `work` on consecutive runs of `items`, from `threads` threads, this one included."""
    if threads == 1:
        work(items)
        return
    step = -(-len(items) // (16 * threads))
    runs = iter([items[i : i + step] for i in range(0, len(items), step)])
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for run in runs:
                work(run)
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=drain) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
