"""The gradient statistics of each parameter, as a table."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd

from leapwatch._geometry.columns import run_of
from leapwatch._geometry.condition import best_diagonal, inflation
from leapwatch._geometry.identities import identities
from leapwatch._geometry.run import FEWEST_DRAWS
from leapwatch._record.record import Record
from leapwatch._report.phrasebook import Phrasebook
from leapwatch._trace.selection import VarNames, select_names, title


def gradient_table(record: Record, var_names: VarNames) -> pd.DataFrame:
    gradients = record.arrays.get("gradients")
    if not gradients or "positions" not in record.arrays:
        raise ValueError(f"This run has no gradients. {Phrasebook.of(record.attrs).for_gradients}")
    sites = select_names(list(gradients), var_names, record.names.site)
    chosen = {"gradients": {site: gradients[site] for site in sites}}
    run = run_of(replace(record, arrays=record.arrays | chosen))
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
    index = [
        title(site, labels)
        for site in run.gradient_sites
        for labels in itertools.product(*record.axes(site, run.layout.shapes[site]).values())
    ]
    return pd.DataFrame(columns, index=index)
