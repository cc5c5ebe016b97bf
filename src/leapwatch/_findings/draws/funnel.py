"""`funnel`: one that hampers the chains, and for which the model offers no cure."""

from dataclasses import replace

from leapwatch._findings.advice import funnel_fact, funnel_members
from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, NotRun, Outcome
from leapwatch._geometry.funnel import Funnel
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Kind

_GUESS = "A guess, without the model: if {driver} is the "


def detect(evidence: Evidence) -> Outcome:
    if not evidence.is_strained or (funnel := evidence.funnel) is None:
        return PASSED
    if not evidence.knows_sampled_variables:
        return NotRun("the trace does not hold the variables that its tuned sampler moved in")
    run = evidence.as_sampled
    driver = run.layout.owners[funnel.driver]
    # A site that is non-centred already, and rightly so, leaves only the tails of its scale.
    if {driver, *funnel.affected} & evidence.rightly_non_centred:
        return PASSED
    site, index = run.layout.locate(funnel.columns[0])
    if funnel.is_curved_ridge:
        site, index = run.layout.locate(funnel.driver)
    elif len(funnel.columns) > 1:
        index = None
    found = Draft(
        Kind.FUNNEL,
        funnel_fact(run, funnel),
        tuple(dict.fromkeys([site, driver, *funnel.affected])),
        index,
        facts={"target": funnel_members(run, funnel), "driver": run.layout.label(funnel.driver)},
    )
    return Failed(_advised(found, evidence, funnel))


def _advised(found: Draft, evidence: Evidence, funnel: Funnel) -> Draft:
    run = evidence.as_sampled
    driver = run.layout.owners[funnel.driver]
    if run.is_tuned:
        advice = (
            "Tuning could not remove it. Shorter steps reach further in: try {trial}. A prior "
            "that keeps {driver} from that extreme removes it, and changes the model."
        )
        return replace(found, advice=advice, trial={"target_accept_prob": 0.99})
    if funnel.is_curved_ridge:
        edit = "Sample {driver} as an offset from what {target} predicts."
        return replace(found, advice="The ridge is curved.", edit=edit)
    if evidence.has_model:
        return _with_the_model(found, evidence, driver)
    if driver == found.sites[0]:
        return replace(found, edit="Sample {target} in units of the scale that {driver} sets.")
    if funnel.change > 0:
        advice = _GUESS + (
            'precision of "{site}", non-centre that; if it multiplies "{site}" and the data are '
            "strong, sample their product instead.{or_tune}"
        )
    else:
        advice = _GUESS + 'scale in the prior of "{site}", non-centre that. {non_centring}'
    return replace(found, advice=advice)


def _with_the_model(found: Draft, evidence: Evidence, driver: str) -> Draft:
    target = evidence.model.target
    scales = target.structure.scales
    site = next((s for s in (*found.sites, *target.layout.shapes) if driver in scales[s]), None)
    if site is None:
        return replace(
            found, advice="Cause unknown: {driver} sets the spread of no prior.{or_tune}"
        )
    message = (
        f'{found.message} The spread in the prior of "{site}", {target.location(site)}, depends '
        f'on "{driver}", and no ready change of variables fits that {target.sites[site].family}.'
    )
    return replace(found, message=message, sites=(site, driver), index=None, advice="{or_tune}")
