"""Analyses a run while it goes on, within a small share of its time."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from leapwatch._driver.state import RunState
from leapwatch._record.record import Record
from leapwatch._report.report import Finding
from leapwatch._timing import clock
from leapwatch._timing.progress import EffectiveDraws

_FIRST_SECONDS = 3.0
_SHARE = 0.01
# Each look is another chance of a false alarm, so they grow rarer.
_LEAST_GAP, _GROWTH = 1.0, 0.25
# About what an analysis takes for each number in the windows, before one has been timed.
_SECONDS_PER_NUMBER = 2e-7
_FEWEST_FOR_ESS = 50


class Watcher:
    """Call it between chunks. It gives the latest findings, and tells ``on_ess`` the least ESS."""

    def __init__(
        self,
        run: RunState,
        note_adaptation: Callable[[], None],
        on_ess: Callable[[EffectiveDraws], None] | None,
    ) -> None:
        self._run, self._note_adaptation, self._on_ess = run, note_adaptation, on_ess
        self._findings: tuple[Finding, ...] = ()
        self._began = run.running_seconds
        self._findings_due = self._ess_due = _FIRST_SECONDS
        self._spent = 0.0
        self._saw_warmup_end = False

    def __call__(self) -> tuple[Finding, ...]:
        run = self._run
        ran = run.running_seconds - self._began
        if ran < _FIRST_SECONDS or self._spent > _SHARE * ran or run.finished:
            return self._findings
        # A funnel needs many draws to show, so the last look in warmup is not left to chance.
        near_end = max(t.iteration for t in run.tallies) >= 0.9 * run.schedule.warmup
        began = clock.now()
        try:
            with np.errstate(all="ignore"):
                self._look(ran, near_end)
        except Exception as error:
            # Whatever breaks the analysis, it must not cost the user the run.
            self._spent = math.inf
            message = f"The live analysis failed with {error!r}. The run goes on without it."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._spent += clock.now() - began
        return self._findings

    def _look(self, ran: float, near_end: bool) -> None:
        last_look = near_end and not self._saw_warmup_end
        if (ran >= self._findings_due or last_look) and self._can_afford(ran):
            self._findings_due, self._saw_warmup_end = ran + _LEAST_GAP, near_end
            if self._find():
                self._findings_due = ran + max(_LEAST_GAP, _GROWTH * ran)
        elif self._on_ess and ran >= self._ess_due:
            self._ess_due = ran + _LEAST_GAP
            self._measure(self._on_ess)

    def _can_afford(self, ran: float) -> bool:
        numbers = self._run.recent_numbers
        return self._spent + numbers * _SECONDS_PER_NUMBER <= _SHARE * ran

    def _find(self) -> bool:
        from leapwatch._findings.provisional import Provisional
        from leapwatch._findings.resolver import examine
        from leapwatch._geometry.columns import latest_run

        self._note_adaptation()
        if not (latest := latest_run(Record({}, [], recent=self._run.recent()))):
            return False
        self._findings = examine(Provisional(*latest)).findings
        return True

    def _measure(self, on_ess: Callable[[EffectiveDraws], None]) -> None:
        from leapwatch._geometry.progress import least_ess

        run, table = self._run, self._run.rows["sampling"]
        chains = [chain for chain, length in enumerate(table.lengths) if length >= _FEWEST_FOR_ESS]
        rows = table.block(chains) if chains else {}
        if found := least_ess(rows.get("positions") or rows.get("draws", {})):
            plan, (ess, is_bound) = run.schedule, found
            judged = len(chains) * min(table.lengths[chain] for chain in chains)
            # The chains that are ahead have more draws than were judged.
            ess *= sum(table.lengths) / judged
            done = sum(table.lengths) / (plan.chains * (plan.samples // plan.thinning))
            rate = ess / max(run.timing.sampling_seconds, 1e-9)
            on_ess(EffectiveDraws(ess, is_bound, rate, done))
