"""The runs of a watched program: saves each, holds the latest few, and reports on all."""

import contextlib
import re
import threading
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from leapwatch._compat.signals import is_from_signal_handler
from leapwatch._display.stream import Stream, say
from leapwatch._pickles import import_private
from leapwatch._report.text import duration
from leapwatch._watch.block import WatchedRun

if TYPE_CHECKING:
    from leapwatch._sampling.mcmc import MCMC
    from leapwatch._trace.pymc_fit import PymcFit

_MOST_HELD, _MOST_NAMED = 5, 10
_VERDICTS = {True: "can be trusted", False: "cannot be trusted", None: "could not be judged"}


class Runs:
    """``losses`` has a sentence for each file that was asked for and could not be written."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self.losses: list[str] = []
        self._held: deque[WatchedRun] = deque()
        self._count, self._seconds = 0, 0.0
        self._verdicts: Counter[bool | None] = Counter()
        self._doubtful: list[str] = []
        names = (re.fullmatch(r"run_(\d+)\.nc", p.name) for p in folder.iterdir()) if folder else ()
        self._saved = max((int(name[1]) for name in names if name), default=0)

    def add(self, run: WatchedRun) -> None:
        with self._lock:
            self._count += 1
            self._held.append(run)
            if self._folder:
                with _reported(f"saving run {run.number}", self.losses):
                    self._save(run.mcmc, self._folder)
            if len(self._held) > _MOST_HELD:
                oldest = self._held.popleft()
                with _reported(f"judging run {oldest.number}"):
                    self._sum_up(oldest.number, oldest.mcmc)

    def report(self, page: Path | None) -> None:
        if not self._count:
            say(
                "leapwatch: no run of NumPyro or PyMC was watched, so nothing was written. Runs in "
                "other processes are left alone."
            )
            return
        if earlier := self._count - len(self._held):
            counts = ", ".join(
                f"{n:,} {_VERDICTS[verdict]}" for verdict, n in self._verdicts.items()
            )
            say(
                f"leapwatch: the first {earlier:,} of {self._count:,} runs took "
                f"{duration(self._seconds)}. By their draws alone, {counts}."
            )
            for line in self._doubtful:
                say(f"   {line}")
        doubtful = None
        for run in list(self._held):
            with _reported(f"the report on run {run.number}"):
                if not self._describe(run):
                    doubtful = run
        if page:
            shown = doubtful or self._held[-1]
            with _reported(f"writing {page}", self.losses):
                from leapwatch._page.api import save_report

                save_report(shown.mcmc, page, progress_bar=False)
                say(f"leapwatch: {page} has the whole report on run {shown.number}.")

    def _save(self, mcmc: "MCMC | PymcFit", folder: Path) -> None:
        trace = import_private("_trace.api").to_arviz(mcmc)
        while True:
            self._saved += 1
            # Another program may be saving to the same folder.
            with contextlib.suppress(FileExistsError):
                (file := folder / f"run_{self._saved:04d}.nc").touch(exist_ok=False)
                break
        try:
            trace.to_netcdf(str(file))
        except BaseException:
            file.unlink(missing_ok=True)
            raise

    def _sum_up(self, number: int, mcmc: "MCMC | PymcFit") -> None:
        state_of = import_private("_driver.results").state_of
        from leapwatch._findings.evidence import Evidence
        from leapwatch._findings.resolver import examine
        from leapwatch._geometry.columns import run_of
        from leapwatch._timing.timing import stage_seconds
        from leapwatch._trace.pymc_fit import PymcFit

        self._seconds += sum(stage_seconds(mcmc.timing).values())
        source = mcmc if isinstance(mcmc, PymcFit) else state_of(mcmc)
        if source and not _is_warmup_alone(mcmc):
            run = run_of(source.record())
            verdict = examine(Evidence(run)).verdict
            self._verdicts[verdict.trustworthy] += 1
            if verdict.trustworthy is False and len(self._doubtful) < _MOST_NAMED:
                self._doubtful.append(f"Run {number}: {verdict}")

    def _describe(self, run: WatchedRun) -> bool:
        """Gives whether there is nothing to doubt."""
        diagnose = import_private("_diagnose.api").diagnose
        from leapwatch._report.report import Report, report_text
        from leapwatch._timing.timing import rate, time_spent

        timing = run.mcmc.timing
        heading = f"leapwatch: run {run.number}:"
        if not run.is_timing_shown:
            cost = "; ".join(filter(None, [rate(timing), time_spent(timing)]))
            heading += f" {cost}."
        if _is_warmup_alone(run.mcmc):
            say(f"{heading} It was warmup alone.")
            return True
        report = diagnose(run.mcmc, progress_bar=False)
        lines = (f"{heading} {report.summary[0]}",)
        Stream().write(report_text(Report(report.findings[:1], summary=lines)) + "\n")
        return bool(report.trustworthy)


def _is_warmup_alone(mcmc: "MCMC | PymcFit") -> bool:
    from leapwatch._driver.results import state_of

    state = state_of(mcmc)
    return state is not None and not state.schedule.samples


@contextlib.contextmanager
def _reported(task: str, losses: list[str] | None = None) -> Iterator[None]:
    """No failure of ours may cost the program its result, or reach it as a warning."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        failure = f"{task} failed with {error!r}."
        say(f"leapwatch: {failure}")
        if losses is not None:
            losses.append(failure)
        if is_from_signal_handler(error):
            raise
