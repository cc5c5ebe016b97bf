"""`circular`: an angle whose interval is cut where the posterior has mass."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import Reparam
from scipy.special import expit

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry.run import Run
from leapwatch._inspection.target import Target
from leapwatch._pickles import stored
from leapwatch._report.phrases import code
from leapwatch._report.report import Finding, Kind

# A normal that is cut two sds out has this share within a quarter of an sd of the cut.
_LEAST_SHARE = 0.015
# A chain that goes round the long way this often weighs both ends well enough.
_ENOUGH_CROSSINGS = 20
_END = 9.0


@stored
class Turn(Reparam):
    """Samples an angle on an interval that is turned, so that its ends lie opposite ``middle``."""

    def __init__(self, low: float, high: float, middle: np.ndarray) -> None:
        self.low, self.high, self.middle = low, high, middle

    def __call__(self, name: str, fn: dist.Distribution, obs: object) -> tuple[None, jax.Array]:
        period = self.high - self.low
        flat = dist.Uniform(-period / 2, period / 2).expand(fn.shape()).to_event(fn.event_dim)
        offset = numpyro.sample(f"{name}_turned", flat)
        value = self.low + (self.middle + offset - self.low) % period
        numpyro.factor(f"{name}_log_prior", fn.log_prob(value))
        return None, value

    def __repr__(self) -> str:
        return f"Turn({self.low:.4g}, {self.high:.4g}, {np.round(self.middle, 3).tolist()})"


def detect(evidence: Evidence) -> Outcome:
    target, run = evidence.model.target, evidence.settled
    for site in target.layout.shapes:
        ends = target.sites[site].interval
        if ends and (target.sites[site].family == "VonMises" or site in target.structure.periodic):
            shares = expit(run.x[..., run.layout.spans[site]].astype(float))
            if (element := _cut(target, run, site, shares)) is not None:
                return Failed(_finding(target, site, ends, shares, element))
    return PASSED


def _against_an_end(shares: np.ndarray) -> np.ndarray:
    """By chain and element. ``shares`` say how far along the interval each draw is."""
    gaps = np.minimum(shares, 1 - shares)
    return np.mean(gaps < gaps.std(1, keepdims=True) / 4, axis=1)


def _cut(target: Target, run: Run, site: str, shares: np.ndarray) -> int | None:
    crossings = np.count_nonzero(np.diff(shares > 0.5, axis=1), axis=1)
    pressed = ((_against_an_end(shares) > _LEAST_SHARE) & (crossings < _ENOUGH_CROSSINGS)).any(0)
    position = run.x[0, run.length - 1][run.layout.columns(list(target.layout.shapes))]
    for element in np.flatnonzero(pressed)[:3].tolist():
        own = np.arange(target.size) == target.layout.spans[site].start + element
        # The Jacobian is the same at both ends.
        low, high, inside = (target.at(np.where(own, x, position)).value for x in (-_END, _END, 0))
        if abs(low - high) < 0.1 + 0.02 * abs(inside - low - _END):
            return element
    return None


def _finding(
    target: Target, site: str, ends: tuple[float, float], shares: np.ndarray, element: int
) -> Finding:
    (low, high), column = ends, target.layout.spans[site].start + element
    turns = np.angle(np.exp(2j * np.pi * shares).sum((0, 1))) / (2 * np.pi) % 1
    middle = (low + (high - low) * turns).reshape(target.layout.shapes[site])
    how = code("from numpyro.handlers import reparam", "model = reparam(model, finding.reparam)")
    message = (
        f"{target.layout.label(column)}, {target.location(site)}, is an angle on ({low:.3g}, "
        f"{high:.3g}), and the density wraps round. Its draws press against an end, which no chain "
        "can cross, so the part of the posterior beyond is missed or wrongly weighed. A longer run "
        f"will not help. Turn the interval so that its ends lie opposite the mode: {how}"
    )
    return Finding(
        Kind.CIRCULAR,
        message,
        (site,),
        target.layout.locate(column)[1],
        reparam={site: Turn(low, high, middle)},
    )
