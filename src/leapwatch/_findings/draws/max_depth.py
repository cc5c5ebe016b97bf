"""`max-depth`: trees that stop at the limit, for no reason that was found."""

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Outcome
from leapwatch._geometry import health
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import (
    percent,
)
from leapwatch._report.report import Kind


def detect(evidence: Evidence) -> Outcome:
    run = evidence.moving
    # The few draws of an unfinished run say less than its latest iterations do.
    if run.is_young or not health.is_capped(run):
        return PASSED
    shares = health.at_depth_limit(run).mean(1)
    cap = int(run.settings.get("max_tree_depth", health.tree_depths(run).max()))
    message = f"{percent(shares.mean())} of transitions reached a tree depth of {cap}"
    if "reached_max_treedepth" in run.stats or "max_tree_depth" in run.settings:
        message += ", where NUTS stops whether or not the path has turned. Use"
    else:
        message += ". If that was the limit, which is not recorded, use"
    advice = "{setting}."
    if cap >= health.DEFAULT_DEPTH:
        advice += " What makes paths this long is unknown.{or_tune}"
    is_capped = shares >= health.CAPPED_SHARE
    chains = () if is_capped.all() else run.numbers(is_capped)
    fix = {"max_tree_depth": max(cap + 2, health.DEFAULT_DEPTH)}
    return Failed(Draft(Kind.MAX_DEPTH, message, chains=chains, fix=fix, advice=advice))
