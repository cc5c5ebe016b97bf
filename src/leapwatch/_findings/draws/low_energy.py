"""`low-energy`: a new momentum moves the energy too little for the chain to reach the tails."""

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Lacking, Outcome
from leapwatch._geometry import health
from leapwatch._geometry.blocks import by_batch
from leapwatch._report.phrases import which_chains
from leapwatch._report.report import Finding, Kind


def detect(evidence: Evidence) -> Outcome:
    run = evidence.moving
    if "energy" not in run.stats:
        return Lacking("E-BFMI (not recorded)") if run.may_be_hamiltonian else PASSED
    if not (low := health.low_on_energy(run)).any():
        return PASSED
    energy = run.stats["energy"] - run.stats["energy"].mean(1, keepdims=True, dtype=float)

    def with_energy(x: np.ndarray) -> np.ndarray:
        x = x - x.mean(1, keepdims=True)
        return np.einsum("cd,cdk->k", energy, x) / np.sqrt(np.sum(x**2, axis=(0, 1)))

    column = int(np.argmax(np.nan_to_num(np.abs(by_batch(with_energy, run.x)))))
    site, index = run.layout.locate(column)
    message = (
        f"E-BFMI is {np.nanmin(health.bfmi(run)):.2f} in {which_chains(run.numbers(low))}, and "
        f"under {health.LEAST_BFMI} the tails are explored too slowly. The energy follows "
        f"{run.layout.label(column)} most closely. Cause unknown: a heavy tail in it, or a funnel "
        "in what it scales, would do this."
    )
    return Failed(Finding(Kind.LOW_ENERGY, message, (site,), index, run.numbers(low)))
