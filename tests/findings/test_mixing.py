"""Ranks, against SciPy's."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from leapwatch._geometry.mixing import normal_scores
from tests.models import noise


def test_equal_values_share_a_rank_and_a_nan_spoils_its_column():
    values = np.round(noise(0, 40, 3))
    values[7, 1] = np.nan
    expected = ndtri((rankdata(values, axis=0) - 3 / 8) / (40 + 1 / 4))
    np.testing.assert_allclose(normal_scores(values), expected)
