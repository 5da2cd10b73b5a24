"""The result of a check, and how it reads."""

import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from attnmask._check.plan import Probe, covered
from attnmask._check.reach import Flags, Reach

Verdict = Literal["ok", "leak", "inconclusive"]
SHOWN_PAIRS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `check_causal` or `check_mask` found. Print it for the diagnosis.

    >>> import numpy as np, attnmask as am
    >>> report = am.check_causal(lambda x: x + np.roll(x, -1, 1), np.eye(2)[None])
    >>> report.ok, report.verdict, report.leaks
    (False, 'leak', [(0, 1)])

    `bool(report)` raises, because `if report:` could mean either outcome. Test `report.ok`.

    Attributes:
        verdict: "ok", "leak", or "inconclusive" when the probes could show nothing.
        leaks: (query, key) pairs, strongest first. For each, two inputs that differed in that key
            alone gave different outputs at that query. A sample, unless `exhaustive=True`.
        strengths: for each pair, the change relative to the size of the output.
        rows: for each pair, the batch rows of the query and of the key.
        module: the first torch submodule that leaks, as in `named_modules()`, or None.
        cause: the likely cause of a leak, or why the check was inconclusive; None when ok.
        coverage: the share of forbidden pairs that a probe put to the test, from 0 to 1.
        passes: how many times the model ran.
        notes: what limited this check.
    """

    verdict: Verdict
    leaks: list[tuple[int, int]]
    strengths: list[float]
    rows: list[tuple[int, int]]
    module: str | None
    cause: str | None
    coverage: float
    passes: int
    notes: list[str]
    # What the two grids are made from. They take time x time cells, so they are made on demand.
    _reach: Reach = field(kw_only=True)
    _clean: list[Probe] = field(kw_only=True)
    _columns: dict[int, NDArray[np.float64]] = field(kw_only=True)

    @property
    def ok(self) -> bool:
        """True only if the probes worked and found no leak."""
        return self.verdict == "ok"

    @property
    def _row(self) -> int:
        return self.rows[0][0] if self.rows else 0

    @cached_property
    def expected(self) -> Flags:
        """(time, time): where a query may depend on a key, in the row that leaked or row 0."""
        return self._reach.grid(self._row) | ~self._reach.judged[self._row, :, None]

    @cached_property
    def influence(self) -> NDArray[np.float64]:
        """(time, time): the measured strength of each key at each query; NaN where unmeasured."""
        length = self._reach.judged.shape[1]
        grid = np.where(covered(self._clean, self._row, np.arange(length), length), 0.0, np.nan)
        for key, column in self._columns.items():
            grid[:, key] = column
        return grid

    def to_dict(self) -> dict[str, Any]:
        """Everything but the two grids, ready for `json.dumps`."""
        names = [name for name in self.__dataclass_fields__ if not name.startswith("_")]
        return {"ok": self.ok} | {name: getattr(self, name) for name in names}

    def __bool__(self) -> bool:
        raise TypeError(
            f"a Report has no truth value (this one's verdict is {self.verdict!r}): test "
            "report.ok, or call assert_causal or assert_mask"
        )

    def __repr__(self) -> str:
        lines = [self._headline(), *map(self._pair, range(min(len(self.leaks), SHOWN_PAIRS)))]
        if len(self.leaks) > SHOWN_PAIRS:
            lines.append(f"and {len(self.leaks) - SHOWN_PAIRS} more in report.leaks")
        if self.module is not None:
            lines.append(f"First leaking module: {self.module or 'the top-level forward'}")
        if self.cause:
            lines.append(f"{'Likely cause' if self.leaks else 'Reason'}: {self.cause}")
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(
            textwrap.fill(line, 96, initial_indent="  " * bool(n), subsequent_indent="    ")
            for n, line in enumerate(lines)
        )

    def _headline(self) -> str:
        effort = f"{self.passes} forward pass{'es' * (self.passes != 1)}"
        if self.verdict == "leak":
            return f"LEAK: outputs depend on tokens that the mask hides ({effort})."
        if self.verdict == "inconclusive":
            return f"INCONCLUSIVE: the model was neither cleared nor caught ({effort})."
        percent = np.floor(self.coverage * 1000) / 10
        return f"OK: no leak found in {percent:g}% of the forbidden pairs ({effort})."

    def _pair(self, index: int) -> str:
        (query, key), (query_row, key_row) = self.leaks[index], self.rows[index]
        pair = f"query {query} saw key {key}"
        if query_row != key_row:
            pair = f"query {query} of row {query_row} saw key {key} of row {key_row}"
        elif len(self._reach.judged) > 1:
            pair += f" in row {query_row}"
        return f"{pair}: its output moved by {self.strengths[index]:.2g} of the output's size"
