"""Sentences and fixes that several detectors give."""

from dataclasses import replace

import numpy as np
from numpyro.infer import init_to_value

from leapwatch._geometry.funnel import Funnel
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import rounded
from leapwatch._types import Options


def start_from(found: Draft, advice: str, run: Run, chain: int) -> Draft:
    """With the fix that starts every chain where this one ended, if the sites have names."""
    start = {site: np.array(draws[chain, -1]) for site, draws in run.draws.items()}
    fix = {} if run.flat_order else {"init_strategy": init_to_value(values=start)}
    return with_start(found, advice, fix)


def with_start(found: Draft, advice: str, fix: Options) -> Draft:
    """``advice`` is a sentence without its end."""
    return replace(
        found,
        fix=fix,
        advice=f"{advice}, as finding.fix does.",
        otherwise=f"{advice}, with {{start}}.",
    )


def funnel_fact(run: Run, funnel: Funnel) -> str:
    side = "high" if funnel.change > 0 else "low"
    return (
        f"The gradient of {funnel_members(run, funnel)} is {rounded(np.exp(abs(funnel.change)))}× "
        f"larger where {run.layout.label(funnel.driver)} is {side} than at the opposite extreme. "
        "No one step size suits both, so the steep part is undersampled."
    )


def funnel_members(run: Run, funnel: Funnel) -> str:
    first = funnel.columns[0]
    return run.layout.label(first) if len(funnel.columns) == 1 else f'"{run.layout.owners[first]}"'
