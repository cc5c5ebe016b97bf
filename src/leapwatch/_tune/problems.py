"""What is wrong with a model before it is tuned, and what tuning cannot cure."""

import jax
import numpy as np

from leapwatch._check.api import check
from leapwatch._check.target import Target
from leapwatch._geometry.columns import build_run
from leapwatch._geometry.correlation import correlation
from leapwatch._geometry.frozen import runaway
from leapwatch._geometry.mixing import rough_mixing
from leapwatch._geometry.symptoms import separate_modes
from leapwatch._report.phrases import counted, rounded
from leapwatch._report.report import Finding, Kind
from leapwatch._timing.timing import Timing
from leapwatch._tune.original import Original
from leapwatch._tune.trial import Trial

_WRONG_NUMBERS = {
    Kind.BAD_DATA,
    Kind.BROADCAST,
    Kind.NONFINITE_VALUE,
    Kind.NONFINITE_GRADIENT,
    Kind.WRONG_GRADIENT,
}
# The trials say more of these than a check can.
_CURABLE = {Kind.SCALE, Kind.CORRELATION}
_FEW_EFFECTIVE = 0.05


def checked(original: Original) -> list[Finding]:
    """The check's findings that are no matter of geometry. Wrong numbers are refused."""
    if original.model is None:
        return []
    strategy = original.settings["init_strategy"]
    report = check(original.kernel.model, original.args, original.kwargs, init_strategy=strategy)
    for finding in report.findings:
        if finding.kind in _WRONG_NUMBERS or (finding.kind == Kind.BAD_INIT and not finding.fix):
            raise ValueError(f"This model has a fault that no tuning can cure: {finding}")
    return [finding for finding in report.findings if finding.kind not in _CURABLE]


def left_over(original: Original, best: Trial, earlier: list[Finding]) -> list[Finding]:
    """The check's findings, and what the best draws still show."""
    assert best.draws
    x, g = jax.tree.map(lambda a: a.reshape(best.chains, -1, *a.shape[1:]), best.draws)
    run = build_run({"positions": x, "gradients": g}, {}, {}, {}, range(best.chains), Timing())
    modes = separate_modes(run, rough_mixing(run))
    if original.structure is None:
        found = [runaway(run), modes]
    else:
        from leapwatch._diagnose.adviser import ModelAdviser

        target = Target(original.kernel.model, original.args, original.kwargs)
        adviser = ModelAdviser(target, None, run)
        ridge = correlation(run, None)
        # Hierarchical effects are told from an intercept by their prior, and are meant to be.
        plain = [s for s in ridge.sites if not original.structure.scales[s]] if ridge else []
        sums = adviser.only_a_sum(plain) if len(plain) > 1 else None
        found = [adviser.unidentified() or sums, modes]
    if best.divergences:
        message = (
            f"{counted(best.divergences, 'transition')} of {best.draws.length:,} still diverged in "
            "the best trial. Cause unknown: pass the full run to lw.diagnose."
        )
        found.append(Finding(Kind.DIVERGENCES, message))
    if not any(found) and best.ess < _FEW_EFFECTIVE * best.draws.length:
        message = (
            f"Even the best trial made only {rounded(np.floor(best.ess))} effective draws of "
            f"{best.draws.length:,}. Cause unknown: pass the full run to lw.diagnose."
        )
        found.append(Finding(Kind.POOR_MIXING, message))
    return [*earlier, *filter(None, found)]
