"""`repeated-rows`: a likelihood that scores the same row many times."""

import jax
import numpy as np

from leapwatch._benchmark.rewrites.fewer_rows import LEAST_SAVING, KeptRows, number_rows, with_rows
from leapwatch._benchmark.rewrites.row_recipe import recipe_for
from leapwatch._benchmark.rewrites.trial import Trial
from leapwatch._inspection.target import Target
from leapwatch._report.phrasebook import Draft
from leapwatch._report.report import Kind

# With fewer rows the sampler's own work outweighs them.
_FEWEST_ROWS = 1000
_POINTS, _STEP = 3, 0.1
_ONCE = "Keep each distinct row once, and weigh it by its count with {weights}."
_TWICE = (
    "Keep two rows for each, at the mean ± the sd of its observations, and weigh them by half its "
    "count with {weights}."
)


def repeated_rows(trial: Trial) -> Draft | None:
    target = trial.target
    moves = np.random.default_rng(0).normal(0, _STEP, (_POINTS, target.size))
    positions = list((trial.position + moves).astype(target.dtype))
    for name in target.structure.observed:
        if np.prod(target.sites[name].shape) < _FEWEST_ROWS:
            continue
        if not (kept := _rows_to_keep(target, name, positions)):
            continue
        program = with_rows(target, name, kept) if trial.can_time else None
        gain = program and trial.gain(program)
        if not gain or gain.is_worthwhile:
            recipe = recipe_for(target, name, kept, positions[0])
            return _word(target, name, kept, str(gain or ""), recipe)
    return None


def _rows_to_keep(target: Target, name: str, positions: list[np.ndarray]) -> KeptRows | None:
    """Rows are alike if they have the same observation, and the same term at each position."""
    states = [target.states(position)[name] for position in positions]
    observed = np.asarray(states[0].value)
    # An "observation" may be computed from latent values.
    is_data = np.array_equal(observed, states[1].value, equal_nan=True)
    if not is_data or observed.shape != np.shape(states[0].log_prob):
        return None
    terms = [np.ravel(state.log_prob) for state in states]
    # Where a link saturates, unlike rows get the same term. Those that do not move count apart.
    unmoved = np.where(terms[0] == terms[1], np.arange(observed.size), -1)
    ways = []
    if target.sites[name].family == "Normal" and np.isfinite(observed).all():
        parameters = _parameters(target, name, positions, observed.shape)
        if (groups := number_rows([*parameters, unmoved], 2 * LEAST_SAVING)) is not None:
            ways.append(KeptRows.by_moments(groups, observed))
    if (groups := number_rows([*terms, observed.ravel(), unmoved], LEAST_SAVING)) is not None:
        ways.append(KeptRows.by_count(groups, observed))
    return min(ways, key=lambda kept: len(kept.rows), default=None)


def _parameters(
    target: Target, name: str, positions: list[np.ndarray], shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Each row's location and scale, with any mask and weight, at each position."""

    def leaves(position: jax.Array) -> list[jax.Array]:
        site = target.sites_at(position)[name]
        return jax.tree.leaves((site["fn"], site["scale"]))

    found = jax.tree.leaves(list(map(target.compile(leaves), positions)))
    return [np.broadcast_to(leaf, shape).ravel() for leaf in found if leaf.size > 1]


def _word(target: Target, name: str, kept: KeptRows, gain: str, recipe: str) -> Draft:
    start = f'Of the {kept.observed.size:,} rows of "{name}", {target.location(name)}, only'
    if kept.values is None:
        message = f"{start} {len(kept.rows):,} are distinct, and each gradient scores them all."
    else:
        message = (
            f"{start} {len(kept.rows) // 2:,} have a distinct normal distribution, and each "
            "gradient scores them all."
        )
    rest = ["The posterior is the same.", gain, recipe and f"Before sampling: {recipe}"]
    edit = f"{_ONCE if kept.values is None else _TWICE} {{rest}}"
    facts = {"rest": " ".join(filter(None, rest))}
    return Draft(Kind.REPEATED_ROWS, message, (name,), edit=edit, facts=facts)
