"""The gradient statistics of each parameter, as a table."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from leapwatch._explain.diagnosis.bias import identities
from leapwatch._explain.diagnosis.condition import best_diagonal, inflation
from leapwatch._explain.diagnosis.findings import FEWEST_DRAWS
from leapwatch._explain.diagnosis.reading import read_run
from leapwatch._explain.diagnosis.run import Run
from leapwatch._trace.attributes import variable_name


def gradient_table(groups: Mapping[str, xr.Dataset], sites: Sequence[str] | None) -> pd.DataFrame:
    if not {"gradients", "unconstrained_posterior"} <= groups.keys():
        raise ValueError(
            "This run has no gradients. Sample with leapwatch.MCMC(..., gradients=True) and a "
            "kernel that uses them, such as NUTS."
        )
    gradients = groups["gradients"]
    if sites is not None:
        if unknown := [site for site in sites if variable_name(site) not in gradients.data_vars]:
            raise ValueError(
                f"var_names has {unknown}, but only these sites have a gradient: "
                f"{list(gradients.data_vars)}."
            )
        gradients = gradients[list(map(variable_name, sites))]
    run = read_run({**groups, "gradients": gradients})
    if run.length < FEWEST_DRAWS:
        raise ValueError(
            f"Each chain has {run.length} draws, and the table needs {FEWEST_DRAWS}. Run longer."
        )
    size, found = run.g.shape[2], identities(run)
    adapted = np.full(size, np.nan)
    for site in run.inverse_mass.keys() & set(run.gradient_sites):
        adapted[run.layout.spans[site]] = np.median(run.inverse_mass[site], axis=0)
    columns = {
        "mean": run.of_x.mean[:size],
        "sd": np.sqrt(run.of_x.variance[:size]),
        "grad_mean": run.of_g.mean,
        "grad_sd": np.sqrt(run.of_g.variance),
        "sd_product": inflation(run),
        "cov": found.miss[1] - 1,
        "z_grad_mean": found.miss[0] / found.error[0],
        "z_cov": found.miss[1] / found.error[1],
        "inv_mass": adapted,
        "best_inv_mass": best_diagonal(run),
    }
    return pd.DataFrame(columns, index=_labels(run, gradients))


def _labels(run: Run, gradients: xr.Dataset) -> list[str]:
    """As ``arviz.summary`` writes them: ``theta[Choate]``."""
    labels = []
    for site in run.gradient_sites:
        variable = gradients[variable_name(site)]
        axes = [variable[dim].values for dim in variable.dims if dim not in ("chain", "draw")]
        for coords in itertools.product(*axes):
            labels.append(f"{site}[{', '.join(map(str, coords))}]" if coords else site)
    return labels
