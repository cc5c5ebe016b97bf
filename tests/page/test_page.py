"""The report as one HTML file."""

import base64
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpyro.infer import NUTS

import leapwatch as lw
from leapwatch._geometry.columns import run_of
from leapwatch._page.pictures import picture
from leapwatch._report.phrases import split_code
from leapwatch._report.report import Kind
from leapwatch._trace.reader import read_record
from tests.models import small, traces


class Page(HTMLParser):
    def __init__(self, source, folder):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.report = lw.save_report(source, folder / "report.html", progress_bar=False)
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data

    @property
    def plots(self):
        """The texts in each."""
        sources = [value for name, value in self.attributes if name == "src"]
        files = [base64.b64decode(s.removeprefix("data:image/svg+xml;base64,")) for s in sources]
        return [[t.text for t in ElementTree.fromstring(f).findall(".//{*}text")] for f in files]


@pytest.mark.parametrize("num_samples", [100, 10**6])
def test_a_run_has_its_verdict_time_gradients_and_versions(tmp_path, num_samples):
    def stop(progress):
        if num_samples > 100 and progress.iteration >= 60:
            raise lw.StopSampling("in warmup")

    sizes = {"num_warmup": 100, "num_samples": num_samples, "progress_rate": 20}
    mcmc = lw.MCMC(NUTS(small.normal), callbacks=stop, progress_bar=False, **sizes)
    mcmc.run(small.KEY)
    page = Page(mcmc, tmp_path)
    assert page.report.trustworthy == lw.diagnose(mcmc).trustworthy
    assert page.report.summary[0] in page.text
    assert any(text.startswith("Where the time went") for text in page.plots[-1])
    assert f"jax {jax.__version__}" in page.text
    if not mcmc.stop_reason:
        assert f"scale{lw.gradient_summary(mcmc).loc['scale', 'mean']:.3g}" in page.text


def test_names_stay_text_and_nothing_is_fetched_or_run(tmp_path):
    names = {"theta": '<script>"$\\frac$', "log_tau": "<img src=x> 尺度 &amp;"}
    x, g = ({names.get(k, k): v for k, v in part.items()} for part in traces.hierarchy(2.0))
    open_before = plt.get_fignums()
    with plt.rc_context({"text.usetex": True}):
        page = Page(traces.trace(x, g), tmp_path)
    assert page.report.findings[0].kind == "funnel"
    prose, code = split_code(page.report.findings[0].message)
    assert prose + "".join(code) in page.text
    assert not {"script", "link", "a", "iframe", "object"} & set(page.tags)
    assert all(value.startswith("data:") for name, value in page.attributes if name == "src")
    assert page.tags.count("img") == len(page.report.findings)
    for name in names.values():
        assert any(text.startswith(f'"{name}"') for text in page.plots[0])
    assert plt.get_fignums() == open_before


def test_a_ridge_is_shown_by_its_two_elements_and_a_long_table_by_its_worst(tmp_path):
    covariance = np.eye(40)
    covariance[7, 33] = covariance[33, 7] = -0.999
    page = Page(traces.trace(*traces.normal(covariance)), tmp_path)
    assert {'"x"[7]', '"x"[33]'} <= set(page.plots[0])
    assert page.tags.count("tr") == 31
    assert "x[33]" in page.text
    assert "the 30 of 40" in page.text


def test_a_trace_without_gradients_or_time_says_so(tmp_path):
    page = Page(traces.trace({"x": traces.slow(0.99)}), tmp_path)
    assert "time was not recorded" in page.text
    assert "no gradients" in page.text
    assert {"draw", '"x"'} <= set(page.plots[0])


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_of_finding_is_drawn_whatever_it_names(kind):
    x, g = traces.hierarchy(chains=2, draws=20)
    stats = {"n_steps": np.ones((2, 20)), "energy": x["mu"], "diverging": x["mu"] > 1}
    run = run_of(read_record(traces.trace(x, g, stats=stats, mass={"mu": np.ones(2)})))
    for sites, index in [(("theta", "log_tau"), (2,)), (("theta",), (9, 9)), (("y",), (0,))]:
        drawn = picture(run, lw.Finding(kind, "", sites, index))
        if sites[0] == "theta":
            about_the_code = (
                "compile",
                "slow-backward",
                "slow-operation",
                "repeated-rows",
                "explicit-inverse",
                "data-work",
            )
            assert bool(drawn) == (kind not in about_the_code)
        plt.close("all")


def test_what_cannot_be_written_is_refused_before_the_run_is_read(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no folder"):
        lw.save_report(None, tmp_path / "missing" / "report.html")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        lw.save_report(None, tmp_path / "report.html")
