"""One tuning from start to finish: check, first pilot, trials, and the result."""

import jax
import jax.numpy as jnp
import numpy as np

from leapwatch._check.api import expecting_bad_numbers
from leapwatch._display.task_bar import TaskBar
from leapwatch._driver.driver import INTERRUPTED
from leapwatch._geometry.mixing import rough_mixing
from leapwatch._geometry.run import Run
from leapwatch._geometry.symptoms import separate_modes
from leapwatch._model.program import compile_quickly
from leapwatch._model.trees import named_leaves
from leapwatch._report.phrases import counted, rounded
from leapwatch._report.report import Finding, Kind
from leapwatch._report.text import duration
from leapwatch._timing import clock
from leapwatch._timing.progress import Progress, StopSampling
from leapwatch._tune import first, problems, starts, words
from leapwatch._tune.draws import Sites
from leapwatch._tune.original import Original
from leapwatch._tune.pilots import Halted, Pilots
from leapwatch._tune.result import Tried, Tuned
from leapwatch._tune.search import Search
from leapwatch._tune.trial import Candidate, Trial
from leapwatch._types import InitStrategy, Options, PyTree
from leapwatch._wrapper.wrapper import tracing

# A stored gradient that is further than this share from ours belongs to another density.
_OTHER_DENSITY = 0.2


class Tuning:
    """Its state is good at any moment, so the result can be made whenever it is cut short."""

    def __init__(
        self, original: Original, key: jax.Array, bar: TaskBar, time_limit: float | None
    ) -> None:
        self._original, self._bar, self._limit = original, bar, time_limit
        self._keys = jax.random.split(key, 3)
        self._began, self._doing = clock.now(), ""
        self._pilots = Pilots(original, self._watch)
        self._search: Search | None = None
        self._findings: list[Finding] = []
        self._notes: list[str] = []
        # Arguments without which the kernel cannot start.
        self._repairs: Options = {}
        self._first_name = "as given"
        forward = original.settings["forward_mode_differentiation"]
        derive = jax.jacfwd if forward else jax.grad
        self._compiled = compile_quickly(
            derive(lambda z: (original.potential(z),) * 2, has_aux=True)
        )

    def run(self, init_params: PyTree, source: object) -> Tuned:
        reason = None
        try:
            self._go(init_params, source)
        except Halted as halt:
            reason = str(halt)
        except KeyboardInterrupt:
            reason = INTERRUPTED
        self._bar.stage("finishing")
        return self._result(reason)

    def _go(self, init_params: PyTree, source: object) -> None:
        original = self._original
        self._bar.stage("checking the model")
        self._mind_the_time()
        self._findings = problems.checked(original)
        if any(finding.kind == Kind.IMPROPER for finding in self._findings):
            return
        for finding in [f for f in self._findings if "init_strategy" in f.fix]:
            self._repairs = {"init_strategy": finding.fix["init_strategy"]}
            self._findings.remove(finding)
            self._notes.append(f"The pilots started otherwise than the kernel given: {finding}")

        self._bar.stage("the first pilot")
        self._mind_the_time()
        run, cost = self._given_run(source) or self._first_pilot(init_params)
        lost = first.astray(run)
        if lost.any():
            self._notes.append(
                f"{counted(int(lost.sum()), 'chain')} of the first {len(lost)} stayed frozen, or "
                "where a rough estimate finds next to no probability. The trials start elsewhere."
            )
        settled = run.only(~lost)
        if modes := separate_modes(settled, rough_mixing(settled)):
            # A trial whose chains ended up in one of the modes would win, and hide the others.
            self._findings.append(modes)
            return
        self._bar.stage("trying cures")
        self._search = Search(
            original,
            self._pilots,
            self._keys[2],
            first.as_trial(run, original, cost),
            first.draws_of(settled, original),
            self._announce,
        )
        self._search.run(needs_starts=bool(lost.any()))

    def _given_run(self, source: object) -> tuple[Run, float | None] | None:
        if source is None:
            return None
        if (run := first.read_given(source, self._original)) is None:
            self._notes.append("The run had too few draws with gradients, so a pilot was run.")
            return None
        x, g = ({s: a[-1] for s, a in side.items()} for side in first.draws_of(run, self._original))
        shapes = self._original.shapes
        same = all(x[site].shape == shapes[site] for site in x)
        ours = self._evaluate(x)[1] if same else {}
        error = sum(np.sum((ours[site] + g[site]) ** 2) for site in ours)
        if not same or error > _OTHER_DENSITY**2 * np.mean(np.sum(run.g.astype(float) ** 2, 2)):
            raise ValueError(
                "The run's gradients are not this model's. Pass the model_args and model_kwargs "
                "that the run had, or leave out run=."
            )
        self._first_name = "the run given"
        cost = run.timing.gradient
        return run, None if cost is None or cost.is_upper_bound else cost.seconds

    def _first_pilot(self, init_params: PyTree) -> tuple[Run, float | None]:
        original, given = self._original, None
        if init_params is not None:
            position = self._pilots.cast(named_leaves(init_params))
            given = original.shaped(starts.around(position, self._evaluate, self._keys[0]))
        run, cost, spent = first.run_as_given(
            original, self._keys[1], given, self._repairs, self._watch
        )
        self._pilots.spent += spent
        return run, cost

    def _evaluate(self, position: Sites) -> tuple[jax.Array, Sites]:
        with tracing():
            try:
                gradient, value = self._compiled(self._pilots.cast(position))
            except jax.errors.JaxRuntimeError:  # A solver may refuse a point.
                return jnp.array(jnp.nan), position
        return value, jax.device_get(gradient)

    def _announce(self, candidate: Candidate) -> None:
        self._mind_the_time()
        self._doing = words.label(candidate, self._original)
        self._bar.say(self._doing)

    def _watch(self, progress: Progress) -> None:
        self._bar.say(f"{progress.iteration}/{progress.total} {self._doing}")
        self._mind_the_time(StopSampling)

    def _mind_the_time(self, signal: type[Exception] = Halted) -> None:
        if self._limit is not None and clock.now() - self._began >= self._limit:
            raise signal(f"time limit of {self._limit:g} s reached")

    def _result(self, reason: str | None) -> Tuned:
        original, search = self._original, self._search
        kernel = original.copy(**self._repairs) if self._repairs else original.kernel
        changes = [f"Use {k}={_name(v)}." for k, v in self._repairs.items()]
        winner, rows = search and search.winner, []
        if search:
            with tracing(), expecting_bad_numbers():
                shown = winner or search.fullest
                self._findings = problems.left_over(original, shown, self._findings)
            rows = [self._row(t, kept=t is (winner or search.trials[0])) for t in search.trials]
        if winner and winner.candidate and winner.draws:
            best = winner.candidate
            begin = self._pilots.cast(starts.beyond(winner, best.centrings, self._evaluate))
            kernel = original.tuned(best, winner.step_size, begin, self._repairs)
            changes += words.changes(best, original, winner.draws.x)
        gradients = self._pilots.spent
        spent = f"Tuning took {duration(clock.now() - self._began)} and {gradients:,} gradients"
        summary = [
            self._verdict(),
            f"{spent}; it stopped early: {reason}." if reason else f"{spent}.",
        ]
        return Tuned(
            kernel,
            tuple(changes),
            tuple(self._findings),
            tuple(rows),
            gradients,
            reason,
            (*summary, *self._notes),
        )

    def _verdict(self) -> str:
        search = self._search
        same = "apart from its start" if self._repairs else "unchanged"
        if not search or len(search.trials) == 1:
            return f"No cure was tried, so the kernel is {same}."
        if not (winner := search.winner):
            return f"Nothing beat the kernel given beyond chance, so it is {same}."
        before = search.baseline
        gain = (winner.ess / winner.gradients) / (before.ess / before.gradients)
        return (
            f"In short pilots, the tuned kernel made {rounded(gain)}× the effective draws per "
            f"gradient, with {counted(winner.divergences, 'divergence')} against "
            f"{before.divergences:,}."
        )

    def _row(self, trial: Trial, kept: bool) -> Tried:
        name = words.label(trial.candidate, self._original) if trial.candidate else self._first_name
        if trial.draws is None:
            return Tried(name, 0, None, None, None, None, kept)
        seconds = trial.cost and trial.cost * trial.gradients
        figures = trial.draws.length, trial.ess, trial.gradients, seconds, trial.divergences
        return Tried(name, *figures, kept)


def _name(strategy: InitStrategy) -> str:
    return getattr(strategy, "func", strategy).__name__
