"""What a run does not hold, and so what was not looked at."""

from collections.abc import Iterator, Sequence

from leapwatch._geometry.run import FEWEST_DRAWS, Run
from leapwatch._record.record import FEWEST_FOR_GEOMETRY
from leapwatch._report.phrases import quoted
from leapwatch._report.text import duration


def not_looked_at(run: Run, notes: Sequence[str]) -> str | None:
    """``notes`` say what the detectors lacked."""
    gaps = [*_time(run), *_draws(run), *notes, run.settings.get("skipped")]
    if not any(gaps):
        return None
    line = f"Not looked at: {'; '.join(filter(None, gaps))}."
    # Our own run may leave out some sites' gradients on purpose.
    is_short = run.words.is_foreign and run.g.shape[2] < run.layout.size
    if run.may_be_hamiltonian and run.length and (is_short or not run.gradient_sites):
        line += f" {run.words.for_gradients}"
    return line


def is_partial(run: Run) -> bool:
    """Whether a fault of the sampler's could have left no sign in what the run holds."""
    lacks_energy = run.may_be_hamiltonian and "energy" not in run.stats
    if run.length < FEWEST_FOR_GEOMETRY or run.lacks_gradients or lacks_energy:
        return True
    return any(_missing_statistics(run))


def _time(run: Run) -> Iterator[str]:
    if not run.timing.iteration:
        if total := run.settings.get("sampling_time"):
            yield f"where the time went (only its total, {duration(total)}, is recorded)"
        else:
            yield "time (not recorded)"
    elif run.words.is_summed:
        stages = "compiling" if run.timing.warmup else "compiling and warmup"
        yield f"the time of {stages} (not recorded)"


def _draws(run: Run) -> Iterator[str]:
    if run.length < FEWEST_DRAWS or not run.layout.size:
        yield f"the draws (a chain needs {FEWEST_DRAWS})"
        return
    without = [site for site in run.layout.shapes if site not in run.gradient_sites]
    if run.gradient_sites and run.length < FEWEST_FOR_GEOMETRY:
        yield f"geometry and bias (a chain needs {FEWEST_FOR_GEOMETRY} draws)"
    elif run.gradient_sites and without:
        yield f"the geometry of {quoted(without)} (no gradients)"
    yield from (f"{each} (not recorded)" for each in _missing_statistics(run))
    if run.thinning > 1 and "diverging" in run.stats and "n_divergences" not in run.stats:
        yield "divergences between the draws (thinned out)"
    if len(run.chains) == 1:
        yield "agreement between chains (there is one)"


def _missing_statistics(run: Run) -> Iterator[str]:
    if run.may_be_hamiltonian and "diverging" not in run.stats:
        yield "divergences"
    if (run.may_be_hamiltonian or run.gradient_sites) and run.gradient_count is None:
        yield "gradient counts"
    if run.may_be_nuts and "reached_max_treedepth" not in run.stats:
        yield "the limit on tree depth"
