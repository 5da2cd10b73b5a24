"""Chooses probes: which tokens to change, and whose outputs must then stay as they were."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from attnmask._check.reach import Flags, Ints, Reach

MAX_SWEEP = 512  # probes in the default sweep: up to this length it covers every forbidden pair
MIN_PASSES = 24  # very short inputs are swept again with other values
COUNTED_CELLS = 2**22  # coverage is exact up to this many pairs in a row, and sampled beyond


@dataclass(frozen=True)
class Probe:
    """`changed` tokens get new values; `watched` queries may depend on none of them."""

    changed: Flags
    watched: Flags
    large: bool = False  # whether to use the largest values that the model tolerates
    scene: int = 0  # 0 starts from the caller's input, any other number from a random one
    mapped: bool = False  # whether to record what one changed token does to every query


def token(reach: Reach, row: int, key: int) -> Flags:
    flags = np.zeros_like(reach.judged)
    flags[row, key] = True
    return flags


def plan(reach: Reach, budget: int | None, rng: np.random.Generator) -> list[Probe]:
    """The probes in order: first one that shows a gross leak at once, then the full sweep."""
    rows = list(_across_rows(reach))
    opening = _opening(reach)
    room = MAX_SWEEP if budget is None else max(1, budget - 1 - len(opening) - len(rows))
    sweep = list(_sweep(reach, room, rng))
    if not sweep and not rows:
        return []
    probes = [*opening, *sweep[:1], *rows, *sweep[1:]]
    # Routing leaks show on some inputs only, so the rest starts from other ones. Each new input
    # costs a pass, and so four probes take five.
    spare = max(MIN_PASSES - len(probes), 5) if budget is None else budget - 1 - len(probes)
    again = itertools.cycle(sweep[:1] + rows[:2] + sweep[1:])
    for count, probe in zip(range(spare * 4 // 5), again, strict=False):
        probes.append(Probe(probe.changed, probe.watched, count % 4 == 3, 1 + count // 4))
    return probes if budget is None else probes[: budget - 1]


def mapping(reach: Reach) -> Iterator[Probe]:
    """Each key of row 0 alone."""
    for key in range(reach.judged.shape[1]):
        changed = token(reach, 0, key)
        yield Probe(changed, reach.blind_to(changed), mapped=True)


def _opening(reach: Reach) -> list[Probe]:
    """Change one token alone, so that a gross leak needs no narrowing down."""
    for key in (reach.judged.shape[1] - 1, 0):
        changed = token(reach, 0, key)
        if (watched := reach.blind_to(changed))[0].any():
            return [Probe(changed, watched)]
    return []


def _across_rows(reach: Reach) -> Iterator[Probe]:
    """Two rows differ in some bit of their index, so these part every ordered pair of rows."""
    batch, length = reach.judged.shape
    for bit, side in itertools.product(range((batch - 1).bit_length()), (0, 1)):
        changed = np.repeat((np.arange(batch)[:, None] >> bit) % 2 == side, length, axis=1)
        if (watched := reach.blind_to(changed)).any():
            yield Probe(changed, watched, large=True)


def _sweep(reach: Reach, room: int, rng: np.random.Generator) -> Iterator[Probe]:
    """For each span of keys: watch who cannot reach it, and change all that they cannot reach."""
    edges = _edges(reach.judged.shape[1], room, rng)
    seen = set()
    for index in _coarse_to_fine(len(edges) - 1):
        for stop in (edges[index + 1], edges[index] + 1):  # everyone may reach into a whole span
            keys = np.zeros(reach.judged.shape, bool)
            keys[:, edges[index] : stop] = True
            watched = reach.blind_to(keys)
            if np.count_nonzero(watched):
                if (name := np.packbits(watched).tobytes()) not in seen:
                    seen.add(name)
                    yield Probe(reach.hidden_from(watched), watched, large=True)
                break


def _edges(length: int, room: int, rng: np.random.Generator) -> Ints:
    """Cut the keys into at most `room` spans of about equal size.

    Random cuts find leaks inside chunks, which cuts at round numbers never do. The ends and the
    round numbers are added because kernels go wrong there.
    """
    if length <= room:
        return np.arange(length + 1)
    tile = 2 ** int(np.log2(length / max(1, room // 16)) + 1)
    special = [1, length - 1, *range(tile, length, tile)][: room // 4]
    strata = np.linspace(1, length, max(room - len(special), 2)).astype(np.intp)
    return np.unique([0, *special, *rng.integers(strata[:-1], strata[1:]), length])


def _coarse_to_fine(count: int) -> list[int]:
    """0 to count - 1, from just past the middle, so that every start of the list is spread out."""
    order = sorted(range(count), key=lambda index: f"{index:032b}"[::-1])
    return [(index + count // 2 + 1) % count for index in order]


def covered(probes: Sequence[Probe], row: int, queries: Ints, length: int) -> Flags:
    """The pairs of one row that some probe put to the test: (queries, time)."""
    watched = np.array([probe.watched[row] for probe in probes], bool).reshape(-1, length)
    changed = np.array([probe.changed[row] for probe in probes], np.float32).reshape(-1, length)
    return np.asarray(watched[:, queries].T.astype(np.float32) @ changed > 0)


def coverage(reach: Reach, probes: Sequence[Probe]) -> float:
    """The share of forbidden pairs put to the test: within rows, or else between rows."""
    batch, length = reach.judged.shape
    count = min(length, max(COUNTED_CELLS // length, 16))
    queries = np.linspace(0, length - 1, count).round().astype(np.intp)
    tested = total = 0
    for row in range(batch):
        forbidden = ~reach.grid(row, queries) & reach.judged[row, queries, None]
        total += int(forbidden.sum())
        tested += int((forbidden & covered(probes, row, queries, length)).sum())
    if not total:
        pairs = sum((np.outer(p.watched.any(1), p.changed.all(1)) for p in probes), start=0)
        tested, total = int(np.count_nonzero(pairs)), reach.judged.any(1).sum() * (batch - 1)
    return float(tested / max(total, 1))
