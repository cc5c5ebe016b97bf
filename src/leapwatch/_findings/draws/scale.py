"""`scale`: a mass matrix that is far from what the draws and gradients imply."""

from dataclasses import replace

import numpy as np

from leapwatch._findings.evidence import Evidence
from leapwatch._findings.outcome import PASSED, Failed, Lacking, Outcome, outcome_of
from leapwatch._findings.provisional import Provisional
from leapwatch._geometry import mass_matrix
from leapwatch._geometry.condition import (
    Covariances,
    best_diagonal,
    cost,
    diagonal_axes,
    expected_saving,
    inflation,
)
from leapwatch._geometry.run import Run
from leapwatch._report.phrasebook import Draft
from leapwatch._report.phrases import rounded, which_chains
from leapwatch._report.report import Kind

_LEAST_SAVING = 4


def detect(evidence: Evidence) -> Outcome:
    run = evidence.settled
    # A tuned run's matrix is for other variables. In a funnel, no matrix is right.
    if run.is_tuned or evidence.funnel:
        return PASSED
    if not run.inverse_mass and not mass_matrix.is_opaque(run):
        return Lacking("the mass matrix (not recorded)")
    if found := _mismatch(run, evidence.cost_per_draw):
        return Failed(found, is_cause=bool(evidence.slow_columns.any()))
    if not all(mass_matrix.can_estimate(run, block) for block in run.dense):
        return Lacking("a dense block of the mass matrix (too large, or no gradients)")
    return PASSED


def detect_in_warmup(evidence: Evidence) -> Outcome:
    """Nothing is said of what adaptation will cure."""
    assert isinstance(evidence, Provisional)
    run = evidence.settled
    if not evidence.is_costly or not len(run.usable):
        return PASSED
    return outcome_of(_mismatch(_spread_out(_as_adapted(run) if evidence.is_adapting else run)))


def _as_adapted(run: Run) -> Run:
    """With the best mass matrix that warmup can reach, which its regularisation may spoil."""
    added = mass_matrix.regulariser(run)
    best = np.nan_to_num(best_diagonal(run), nan=1, posinf=1) + added

    def each_chain(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, (len(run.chains), *values.shape))

    dense = dict(run.dense)
    for block in dense:
        if mass_matrix.can_estimate(run, block):
            matrix = Covariances.of(run, run.layout.columns(block)).best()
            dense[block] = each_chain(matrix + added * np.eye(len(matrix)))
    masses = {site: each_chain(best[run.layout.spans[site]]) for site in run.gradient_sites}
    return replace(run, inverse_mass=run.inverse_mass | masses, dense=dense)


def _spread_out(run: Run) -> Run:
    """As if the chains had covered each parameter's whole width. Var x ÷ Var g stays as it is."""
    size = run.g.shape[2]
    gain = np.nan_to_num(np.maximum(1 / np.sqrt(inflation(run)), 1), nan=1, posinf=1)
    x = np.concatenate([run.x[..., :size] * gain, run.x[..., size:]], axis=2)
    return replace(run, x=x, g=run.g * gain)


def _mismatch(run: Run, cost_per_draw: float | None = None) -> Draft | None:
    sites = run.gradient_sites
    if not len(run.usable) or not set(sites) <= run.inverse_mass.keys():
        return None
    adapted = np.concatenate([run.inverse_mass[site] for site in sites], axis=1)
    blocks = {
        block: Covariances.of(run, run.layout.columns(block))
        for block in run.dense
        if mass_matrix.can_estimate(run, block)
    }
    in_blocks = np.isin(run.layout.owners[run.usable], [s for block in run.dense for s in block])
    plain = run.usable[~in_blocks]
    if not blocks and not len(plain):
        return None
    ideal = [covariances.axes(covariances.best()) for covariances in blocks.values()]

    def costs(chain: int) -> tuple[float, float]:
        # A chain is judged by its own draws, so that chains in separate modes do not count.
        of_x, of_g = run.of_x.variances[chain, plain], run.of_g.variances[chain, plain]
        dense = [c.axes(run.dense[block][chain].astype(float)) for block, c in blocks.items()]
        now = cost([diagonal_axes(of_x, of_g, adapted[chain, plain]), *dense])
        return now, cost([diagonal_axes(of_x, of_g, np.sqrt(of_x / of_g)), *ideal])

    now, then = np.array([costs(chain) for chain in range(len(run.chains))]).T
    savings = now / then
    flagged = savings >= _LEAST_SAVING
    if not flagged.any():
        return None
    chain = int(np.nanargmax(savings))
    column, ratio = _worst(run, chain, adapted[chain], plain, list(blocks))
    site, index = run.layout.locate(column)
    saving = expected_saving(now[flagged].mean(), np.median(then[flagged]), cost_per_draw)
    chains = () if flagged.all() else run.numbers(flagged)
    message = (
        f"The mass matrix{f' of {which_chains(chains)}' if chains else ''} makes steps in "
        f"{run.layout.label(column)} {rounded(max(ratio, 1 / ratio))}× too "
        f"{'long' if ratio > 1 else 'short'}."
    )
    added = mass_matrix.regulariser(run)
    cause = "Warmup has not learned its scale: lengthen it, or rescale the parameter."
    if (adapted[chain] == 1).all():
        cause = "It was never adapted: give it a warmup, with {adapt_mass}."
    elif ratio > 1 and added * run.of_g.variance[column] > ratio**2 / 4:
        cause = (
            f"{{library}} adds {added:.0e} to each adapted variance, and the posterior's there is "
            f"{1 / run.of_g.variance[column]:.0e}: rescale the parameter."
        )
    return Draft(
        Kind.SCALE,
        message,
        (site,),
        index,
        chains,
        mass_matrix.ready_matrix(run, list(run.dense)),
        advice=cause + " For {fewer}, use {setting}.",
        otherwise=cause + " The right matrix would take {fewer}.",
        gain=saving,
    )


def _worst(
    run: Run, chain: int, adapted: np.ndarray, plain: np.ndarray, blocks: list[tuple[str, ...]]
) -> tuple[int, float]:
    """The column whose steps are furthest from the right length, and the ratio to that length."""
    ratios = np.ones(len(adapted))
    # Anything from the best diagonal up to the variance, which NumPyro aims for, is right.
    best, variance = best_diagonal(run)[plain], run.of_x.variance[plain]
    ratios[plain] = adapted[plain] / np.clip(adapted[plain], best, np.maximum(best, variance))
    for block in blocks:
        columns = run.layout.columns(block)
        masses = np.diag(np.linalg.pinv(run.dense[block][chain].astype(float), rtol=1e-14))
        # In a dense block the width across the ridge counts as well as the length along it.
        across = run.of_g.variance[columns] / masses
        along = adapted[columns] / run.of_x.variance[columns]
        ratios[columns] = np.where(across * along > 1, across, along)
    column = int(np.nanargmax(np.abs(np.log(ratios))))
    return column, float(np.sqrt(ratios[column]))
