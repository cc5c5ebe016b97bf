"""Traces whose chains xarray has padded to one length, or whose variables are not all numbers."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import leapwatch as lw
from leapwatch._trace.reader import read_record
from tests.models.traces import text

DRAWS = np.random.default_rng(0).normal(size=(3, 600, 2))


def padded(spans):
    def joined(variables):
        chains = [
            xr.Dataset(variables(chain), {"draw": range(600)}).isel(draw=slice(*span))
            for chain, span in enumerate(spans)
        ]
        return xr.concat(chains, "chain", join="outer").assign_coords(chain=range(len(spans)))

    stats = {"diverging": ("draw", np.zeros(600, bool)), "n_steps": ("draw", np.full(600, 3))}
    posterior = joined(lambda chain: {"x": (("draw", "side"), DRAWS[chain])})
    return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": joined(lambda _: stats)})


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(10, 600)), min_size=2, max_size=3))
def test_each_chain_has_its_own_draws_and_no_padding(spans):
    record = read_record(padded(spans))
    for chain, (start, stop) in enumerate(spans):
        rows = record.rows(chain)
        np.testing.assert_array_equal(rows["draws"]["x"], DRAWS[chain, start:stop])
        np.testing.assert_array_equal(rows["stats"]["diverging"], np.zeros(stop - start))


def test_padding_is_not_blamed_on_the_model(tmp_path):
    trace = padded([(0, 600), (0, 600), (0, 250)])
    trace.to_netcdf(tmp_path / "padded.nc")
    for source in (trace, tmp_path / "padded.nc"):
        report = lw.diagnose(source)
        assert (report.trustworthy, report.findings) == (None, ())
        assert "chain 2 has only 250 draws of 600" in text(report)


@pytest.mark.parametrize("chains", [1, slice(None)])
def test_nan_that_the_sampler_made_is_no_padding(chains):
    trace = padded([(0, 600)] * 2)
    trace["posterior"]["x"].values[chains, 500:] = np.nan
    assert read_record(trace).lengths == [600, 600]
    assert lw.diagnose(trace).trustworthy is False


def test_a_variable_that_cannot_be_judged_is_named():
    trace = padded([(0, 600)] * 2)
    trace["posterior"]["wave"] = trace["posterior"]["x"] * 1j
    assert '"wave" (not real numbers' in text(lw.diagnose(trace))
