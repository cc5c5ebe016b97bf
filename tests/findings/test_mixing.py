"""ESS and R-hat, against ArviZ's and SciPy's."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter
from scipy.special import ndtri
from scipy.stats import rankdata

from leapwatch._geometry.columns import run_of
from leapwatch._geometry.mixing import measure_mixing, normal_scores
from leapwatch._trace.reader import read_record
from tests.models import noise
from tests.models.traces import trace


@pytest.mark.parametrize("draws", [12, 60, 1000])
def test_ess_and_rhat_are_those_of_arviz(draws):
    shocks = noise(0, 4, draws)
    columns = [lfilter([1], [1, -memory], shocks) for memory in (-0.9, -0.3, 0, 0.6, 0.99)]
    apart = shocks + np.arange(4)[:, None]
    x = np.stack([*columns, apart, np.exp(3 * shocks)], axis=-1)
    found = measure_mixing(run_of(read_record(trace({"x": x}))))
    theirs = xr.Dataset({"x": (("chain", "draw", "column"), x)})
    tail = az.ess(theirs, method="tail", prob=(0.05, 0.95))
    assert found.bulk == pytest.approx(az.ess(theirs, method="bulk")["x"].values)
    assert found.tail == pytest.approx(tail["x"].values)
    assert found.rhat == pytest.approx(az.rhat(theirs)["x"].values)


def test_equal_values_share_a_rank_and_a_nan_spoils_its_column():
    values = np.round(noise(0, 40, 3))
    values[7, 1] = np.nan
    expected = ndtri((rankdata(values, axis=0) - 3 / 8) / (40 + 1 / 4))
    np.testing.assert_allclose(normal_scores(values), expected)
