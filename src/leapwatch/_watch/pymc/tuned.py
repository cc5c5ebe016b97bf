"""Makes a fit with our tuned sampler, once its density has been found to be PyMC's."""

import warnings
from collections.abc import Sequence

import jax
import numpy as np
from numpyro.infer import NUTS

from leapwatch._backends.pymc.agreement import require_agreement
from leapwatch._backends.pymc.evaluate import OwnDensity, Points, value_names
from leapwatch._backends.pymc.model import PymcModel
from leapwatch._driver.results import state_of
from leapwatch._model.translated import precision_of
from leapwatch._record.record import Record
from leapwatch._sampling.mcmc import MCMC, run_unwatched
from leapwatch._types import Options
from leapwatch._watch.pymc.fit import Fit
from leapwatch._watch.twin import drive, obstacle_to

# PyMC's own, where the call names none. A tuned warmup ends sooner if it can.
_MOST_WARMUP = 1000


def run_tuned(
    fit: Fit, starts: Sequence[Options], step: object, saves_warmup: bool
) -> Record | None:
    """``starts`` and ``step`` are from PyMC's ``init_nuts``. Gives none if the fit was left."""
    mcmc = None
    try:
        names = value_names(fit.model)
        points = {site: np.array([x[name] for x in starts]) for site, name in names.items()}
        model = _translated(fit, points, step)
        mcmc = _sampler(fit, model, saves_warmup)
        with precision_of(model):
            _run(fit, mcmc, points)
    except KeyboardInterrupt:
        # As from PyMC's samplers, the program gets the draws that were finished.
        if not _has_draws(mcmc):
            raise
    # Whatever kept us from starting, their sampler may do better.
    except Exception as error:
        if state_of(mcmc):
            raise
        fit.leave_after(error)
        return None
    state = state_of(mcmc)
    assert state
    if not _has_draws(mcmc):
        raise RuntimeError(
            f"leapwatch: run {fit.number} was stopped in warmup ({state.stop_reason}), so "
            "pm.sample has no draws to return."
        )
    fit.tuned_warmup = state.schedule.warmup
    return state.record()


def _has_draws(mcmc: MCMC | None) -> bool:
    state = state_of(mcmc)
    return state is not None and any(state.rows["sampling"].lengths)


def _translated(fit: Fit, points: Points, step: object) -> PymcModel:
    with warnings.catch_warnings(action="ignore"):
        model = PymcModel.confined(*fit.snapshot())
        density = OwnDensity.of(step, fit.model)
        assert density
        try:
            require_agreement(model, points, *density(points))
        except ValueError as error:
            raise ValueError(f"at the starting points {error}") from error
    return model


def _sampler(fit: Fit, model: PymcModel, saves_warmup: bool) -> MCMC:
    tune = fit.arguments["tune"]
    mcmc = MCMC(
        NUTS(model, **fit.settings),
        num_warmup=_MOST_WARMUP if tune is None else tune,
        num_samples=fit.arguments["draws"],
        num_chains=fit.chains,
        progress_bar=fit.shows_bar,
        save_warmup=saves_warmup,
    )
    if obstacle := obstacle_to(mcmc):
        raise ValueError(obstacle)
    return mcmc


def _run(fit: Fit, mcmc: MCMC, points: Points) -> None:
    key = jax.random.key(int(fit.arguments["random_seed_list"][0]))
    given = {site: x if fit.chains > 1 else x[0] for site, x in points.items()}

    def start() -> None:
        try:
            run_unwatched(mcmc, key, init_params=given)
        finally:
            # They are put on the device at first use, which outside this block would narrow them.
            if state_of(mcmc):
                mcmc.get_samples()

    drive(fit.blocks, fit.number, mcmc, start, "pm.sample")
