"""One check from start to end: search, measure, explain, and put everything back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attnmask._arrays import float_range
from attnmask._check.calling import embedding_size
from attnmask._check.causes import likely_cause
from attnmask._check.compare import is_float
from attnmask._check.judge import FLOAT64_NOISE, Judge
from attnmask._check.locate import first_leaking_module
from attnmask._check.meter import Meter
from attnmask._check.plan import coverage, mapping, plan
from attnmask._check.reach import Reach
from attnmask._check.report import Report, Verdict
from attnmask._check.search import Search
from attnmask._check.subject import Subject
from attnmask._check.survey import Column, could_be_chance, pinned, survey
from attnmask._check.trial import Inconclusive, Trial
from attnmask._check.values import Source


def run(subject: Subject, reach: Reach) -> Report:
    options = subject.options
    rng = np.random.default_rng(options.seed)
    with subject.checking():
        search = Search(Judge(subject, _source(subject, rng)), reach)
        probes = plan(reach, options.budget, rng)
        if probes and options.exhaustive:
            probes += mapping(reach)
        try:
            sighting = search.run(probes)
            return (
                _explain(search, *sighting) if sighting else _report("ok", search, search.columns)
            )
        except Inconclusive as reason:
            return _report("inconclusive", search, [], str(reason))


def _explain(search: Search, trial: Trial, meter: Meter) -> Report:
    """The report of a leak that `meter` shows in `trial`."""
    source, reach = search.source, search.reach
    trial, meter = pinned(trial, meter, source)
    columns = survey(trial, meter, source, reach, meter.subject.options.exhaustive)
    if could_be_chance(columns):
        search.judge.insist(trial, meter)
    cause = likely_cause(columns, reach, trial.style.gain)
    return _report("leak", search, columns, cause, first_leaking_module(trial, meter, reach))


def _source(subject: Subject, rng: np.random.Generator) -> Source:
    x, options = subject.x, subject.options
    if is_float(subject.like):
        limit = float_range(subject.target.xp, subject.like.dtype)
    else:
        limit = options.vocab_size or embedding_size(subject.model, subject.modules, x.max()) or 0
    return Source(x, limit, options.keep, rng)


class _Leak(NamedTuple):
    pair: tuple[int, int]  # (query, key)
    rows: tuple[int, int]
    strength: float


def _leaks(columns: list[Column]) -> list[_Leak]:
    """Those within a row first, then the strongest. A pair of positions is listed once."""
    found = [
        _Leak((query, column.key), (row, column.row), float(column.size[row, query]))
        for column in columns
        for row, query in np.argwhere(column.leaked).tolist()
    ]
    found.sort(key=lambda leak: (leak.rows[0] != leak.rows[1], -leak.strength, leak))
    best: dict[tuple[int, int], _Leak] = {}
    for leak in found:
        best.setdefault(leak.pair, leak)
    return list(best.values())


def _report(
    verdict: Verdict,
    search: Search,
    columns: list[Column],
    cause: str | None = None,
    module: str | None = None,
) -> Report:
    leaks = _leaks(columns)
    shown_row = leaks[0].rows[0] if leaks else 0
    share = coverage(search.reach, search.clean)
    return Report(
        verdict,
        leaks=[leak.pair for leak in leaks],
        strengths=[leak.strength for leak in leaks],
        rows=[leak.rows for leak in leaks],
        module=module,
        cause=cause,
        coverage=share,
        passes=search.judge.subject.passes,
        notes=[
            *_output_notes(search.judge.subject),
            *(_notes(search, share) if verdict == "ok" else []),
        ],
        _reach=search.reach,
        _clean=search.clean,
        _columns={column.key: column.size[shown_row] for column in columns},
    )


def _output_notes(subject: Subject) -> Iterator[str]:
    if len(subject.watched) + len(subject.unwatched) > 1:
        names = " and ".join("".join(f"[{name!r}]" for name in path) for path in subject.watched)
        yield f"the check watched the result's {names}; output= picks what to watch."


def _notes(search: Search, share: float) -> Iterator[str]:
    """What this pass does not show."""
    meter, subject = search.judge.meter, search.judge.subject
    if search.source.kept.any():
        yield "tokens in keep= were never changed, so a leak from one of them could not show."
    elif share < 1:
        yield "some pairs of nearby tokens were not tried; a larger budget= tries more."
    if meter.mode == "float64":
        yield "outputs moved by rounding alone, as with experts or FFTs, so probes ran in float64."
    if meter.tolerance > FLOAT64_NOISE:
        yield f"changes below {meter.tolerance:.1g} of the output's size were taken for rounding."
    if len(subject.x) == 1:
        yield "x has one row, so leaks between batch rows could not show."
    if subject.modules:
        mode, other = ("train", "eval") if subject.modules[0].training else ("eval", "train")
        yield f"this holds for {mode} mode; {other} mode may take other code paths."
    yield (
        "a pass cannot show labels that are not shifted, an input that already holds its target, "
        "a wrong KV cache, a leak in a branch whose weights are still zero, or one that only other "
        "values or lengths trigger."
    )
