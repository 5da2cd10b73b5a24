"""Times attnmask and its peers on one input: interleaved, with the median of each.

A suite is a module with `cases(backend)`, which yields `(name, make)` pairs for a `Backend`.
`make()` builds the inputs and returns a `Case`, so a case that is filtered out costs nothing.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.backends import GPU, Backend, to_numpy


@dataclass
class Case:
    """Callables without arguments. A ratio is the peer's time over ours."""

    ours: Callable
    peers: dict[str, Callable]
    target: float | dict[str, float] = 0.9  # over the fastest peer, or over each one named
    copy: Callable | None = None  # a plain copy of the input: the limit for masking
    most_copies: float | None = None
    flops: float | None = None  # useful work, compared with the machine's matrix product
    tolerance: float | None = 1e-4  # for comparing results with the peers'; None skips that
    pause: float = 0.0  # seconds before each sample, in which the last call's threads come to rest
    notes: list[str] = field(default_factory=list)


@dataclass
class Measurement:
    """A figure that a suite took by itself, and its upper limit if it has one."""

    value: float
    most: float | None
    note: str = ""


def finish(result, backend):
    """Wait until asynchronous work is done."""
    if backend.library == "jax":
        import jax

        jax.block_until_ready(result)
    elif backend.name == "torch-cuda":
        backend.module.cuda.synchronize()
    elif backend.name in GPU:
        backend.module.cuda.get_current_stream().synchronize()


def medians(functions, backend, seconds, pause=0.0):
    """Each function's median time per call, from rounds that take turns for about `seconds`."""
    waits = backend.library == "jax" or backend.name in GPU

    def sample(function, calls):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        for _ in range(calls):
            if waits:
                finish(function(), backend)
            else:
                function()
        return (time.perf_counter() - start) / calls

    for function in functions:
        sample(function, 1)
    calls = [max(1, min(2000, int(3e-3 / sample(function, 1)))) for function in functions]
    samples, deadline = [[] for _ in functions], time.perf_counter() + seconds
    while len(samples[0]) < 5 or time.perf_counter() < deadline:
        for function, count, times in zip(functions, calls, samples, strict=True):
            times.append(sample(function, count))
    return [statistics.median(times) for times in samples]


def matmul_rate(backend, rates={}):  # noqa: B006 (measured once per backend)
    """FLOP/s of a large float32 matrix product."""
    if backend not in rates:
        x = backend.asarray(np.ones((1536, 1536)))
        rates[backend] = 2 * 1536**3 / min(medians([lambda: x @ x] * 3, backend, 0.5))
    return rates[backend]


def _compare(case):
    def arrays(result):
        return [to_numpy(x) for x in (result if isinstance(result, (tuple, list)) else [result])]

    ours = arrays(case.ours())
    for name, peer in case.peers.items():
        for mine, theirs in zip(ours, arrays(peer()), strict=True):
            if not np.array_equal(mine, theirs):
                np.testing.assert_allclose(
                    mine, theirs, case.tolerance, case.tolerance, err_msg=name
                )


def duration(seconds):
    unit, factor = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * factor:.3g} {unit}"


def run(name, case, backend: Backend, seconds):
    """Time a case. Returns its line of the report, and its worst ratio over its target."""
    if isinstance(case, Measurement):
        margin = case.most / max(case.value, 1e-9) if case.most else 1.0
        goal = f" (at most {case.most:g})" if case.most else ""
        return _line(backend, name, [f"{case.value:.3g}{goal}", case.note], margin)
    if case.tolerance is not None:
        _compare(case)
    extra = [case.copy] if case.copy else []
    ours, *others = medians([case.ours, *case.peers.values(), *extra], backend, seconds, case.pause)
    times = dict(zip(case.peers, others, strict=False))
    targets = case.target
    if not isinstance(targets, dict):
        targets = {min(times, key=times.get): targets} if times else {}
    parts, margins = [duration(ours)], [times[p] / ours / goal for p, goal in targets.items()]
    for peer, theirs in times.items():
        goal = f" (target {targets[peer]:g})" if peer in targets else ""
        parts.append(f"{peer} {duration(theirs)} = {theirs / ours:.2f}x{goal}")
    if case.copy:
        goal = f" (at most {case.most_copies:g})" if case.most_copies else ""
        parts.append(f"{ours / others[-1]:.2f} copies{goal}")
        margins += [case.most_copies * others[-1] / ours] if case.most_copies else []
    if case.flops:
        parts.append(f"{case.flops / ours / matmul_rate(backend):.0%} of matmul rate")
    return _line(backend, name, [*parts, *case.notes], min(margins, default=1.0))


def _line(backend, name, parts, margin):
    verdict = "ok  " if margin >= 1 else "MISS"
    return f"{verdict} {backend.name} {name}: {'; '.join(filter(None, parts))}", margin
