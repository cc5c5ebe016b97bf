"""Label switching, from draws whose components are permuted by hand."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import leapwatch as lw
from leapwatch._report.phrases import split_code
from tests.models import noise
from tests.models.detectors import diagnosis_of
from tests.models.traces import CALM, kinds, trace

ORDERS = [[0, 1, 2], [2, 0, 1], [0, 1, 2], [1, 0, 2]]


def mixture(orders=ORDERS):
    true = {
        "löc": [-3, 0, 4] + 0.1 * noise(0, 4, 300, 3),
        "centres": np.arange(6).reshape(3, 2) + 0.1 * noise(1, 4, 300, 3, 2),
        "moves": np.arange(9).reshape(3, 3) + 0.1 * noise(2, 4, 300, 3, 3),
        "slopes": np.array([5, 7, 9]) + noise(3, 4, 300, 3),
    }
    seen = {site: draws.copy() for site, draws in true.items()}
    for chain, order in enumerate(orders):
        for site in ("löc", "centres", "moves"):
            seen[site][chain] = seen[site][chain][:, order]
        seen["moves"][chain] = seen["moves"][chain][:, :, order]
    return true, seen


def sorted_as_printed(finding, source):
    names = {"trace": source}
    exec("\n".join(split_code(finding.message)[1]), names)
    return names["draws"]


def test_the_printed_lines_put_every_site_back_in_order():
    true, seen = mixture()
    source = trace(seen, stats=CALM, sampler="nutpie.nuts")
    report = lw.diagnose(source)
    assert (kinds(report), report.trustworthy) == (["label-switching"], False)
    assert set(report.findings[0].sites) == {"löc", "centres", "moves"}
    for site, draws in sorted_as_printed(report.findings[0], source).items():
        np.testing.assert_array_equal(draws, true[site])


def test_the_weight_of_the_first_of_two_components_turns_into_the_other():
    true = {"mu": [-2, 2] + 0.1 * noise(0, 4, 300, 2), "p": 0.3 + 0.02 * noise(1, 4, 300)}
    seen = {site: draws.copy() for site, draws in true.items()}
    seen["mu"][1], seen["p"][1] = true["mu"][1, :, ::-1], 1 - true["p"][1]
    source = trace(seen, stats=CALM, sampler="nutpie.nuts")
    (finding,) = lw.diagnose(source).findings
    np.testing.assert_allclose(sorted_as_printed(finding, source)["p"], true["p"])


def test_modes_that_no_relabelling_joins_are_not_label_switching():
    _, seen = mixture()
    seen["löc"][1] += 1
    report = lw.diagnose(trace(seen, stats=CALM))
    assert kinds(report) == ["poor-mixing"]
    assert "separate modes" in report.findings[0].message


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_labels_that_switch_within_chains_are_named_only_if_the_model_ignores_them(is_symmetric):
    def model():
        mu = numpyro.sample("mu", dist.Normal(np.array([0, 0 if is_symmetric else 1]), 3))
        numpyro.sample("gap", dist.Normal(abs(mu[0] - mu[1]), 0.2), obs=4.0)

    mu = [-2, 2] + 0.2 * noise(0, 4, 300, 2)
    swapped = (np.arange(300) + 20 * np.arange(4)[:, None]) // 70 % 2 == 1
    mu[swapped] = mu[swapped][:, ::-1]
    found = [finding.kind for finding in diagnosis_of(model, {"mu": mu}).findings]
    assert ("label-switching" in found) == is_symmetric


def test_mirrored_chains_get_the_lines_that_flip_them_and_keep_what_has_no_sign():
    true = {"loading": [0.8, -0.5] + 0.1 * noise(0, 4, 300, 2), "score": 1 + noise(1, 4, 300, 5)}
    seen = {site: draws * np.array([1, -1, 1, 1])[:, None, None] for site, draws in true.items()}
    others = {"sigma": noise(2, 4, 300), "fixed": true["loading"]}
    attrs = {"sampler": "nutpie.nuts", "parameters": '["loading", "score", "sigma"]'}
    source = trace(seen | others, stats=CALM, **attrs)
    (finding,) = lw.diagnose(source).findings
    assert 'The chains agree on "fixed" already' in finding.message
    for site, draws in sorted_as_printed(finding, source).items():
        np.testing.assert_array_equal(draws, (true | others)[site])
