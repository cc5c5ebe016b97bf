"""The gradient statistics of each parameter, as a table."""

import numpy as np
import pandas as pd

from leapwatch._compat.arviz import Datasets
from leapwatch._diagnose.columns import read_run
from leapwatch._diagnose.gaps import how_to_store_gradients
from leapwatch._geometry.bias import identities
from leapwatch._geometry.condition import best_diagonal, inflation
from leapwatch._geometry.findings import FEWEST_DRAWS
from leapwatch._trace.names import Names
from leapwatch._trace.selection import VarNames, elements, select_variables


def gradient_table(groups: Datasets, var_names: VarNames) -> pd.DataFrame:
    if not {"gradients", "unconstrained_posterior"} <= groups.keys():
        raise ValueError(f"This run has no gradients. {how_to_store_gradients(groups)}")
    gradients = select_variables(groups["gradients"], var_names)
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
    names = Names.read(groups["posterior"].attrs)
    each = (elements(gradients[names.variable(site)], site) for site in run.gradient_sites)
    return pd.DataFrame(columns, index=[one.title for site in each for one in site])
