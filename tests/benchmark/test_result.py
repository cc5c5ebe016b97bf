"""What a benchmark concludes from its figures, and how it shows them."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leapwatch import Estimate
from leapwatch._benchmark.alternatives import Alternative
from leapwatch._benchmark.result import Benchmark
from leapwatch._benchmark.sites import SiteCost
from leapwatch._benchmark.verdicts import pick_winner, slow_backward
from tests import STORED


def cost(seconds, stderr=0.0):
    return Estimate(seconds, stderr, 100, settled=math.isfinite(stderr))


def row(name, seconds, stderr=0.0, status="ok"):
    return Alternative(name, f"setting of {name}", status, cost(seconds, stderr), 0.25)


SITES = (SiteCost(("y",), cost(0.375), 0.75), SiteCost(("a", "b", "σ"), cost(0.125), 0.25))
RESULT = Benchmark(
    value=cost(0.03125, 0.001),
    gradient=cost(0.5),
    call=cost(0.75, math.inf),
    spread={"value": 0.003, "gradient": 0.004, "call": math.inf},
    trace_seconds=0.1,
    compile_seconds=1.5,
    peak_bytes=2_500_000,
    dimension=4,
    dtype="float32",
    mode="reverse",
    is_finite=True,
    environment={"device": "cpu:0", "jax": "0.12.0", "numpyro": "0.22.0"},
    sites=SITES,
    alternatives=(
        row("as given", 0.5),
        row("new", 0.25),
        Alternative("forward mode", "", "failed", note="TypeError: no rule"),
    ),
    findings=slow_backward(cost(0.03125), cost(0.5), SITES, 4, forward=False),
)


def test_json_keeps_its_format():
    fixture = json.loads((STORED / "benchmark_format_1.json").read_text())
    written = json.loads(RESULT.to_json())
    fixture["findings"][0]["message"] = RESULT.findings[0].message
    assert written == fixture


def test_the_table_gives_every_figure():
    lines = [" ".join(line.split()) for line in str(RESULT).splitlines()]
    for line in [
        "value 31 ms ± 3.0 ms 1.0×",
        "backward pass 469 ms ± 5.0 ms 15×",
        "gradient (both) 500 ms ± 4.0 ms 16×",
        "Tracing 100 ms, compiling 1.5 s, peak memory 2.5 MB besides the data.",
        "Python's dispatch adds ~250 ms: timeit would report ~750 ms.",
        "a … σ (3 sites) 125 ms 25%",
        "new 250 ms 0.50× 250 ms ok",
        "forward mode - - - failed",
        "forward mode: TypeError: no rule",
        '"new" is 2.0× as fast: use setting of new.',
    ]:
        assert line in lines


def test_a_value_slower_than_its_gradient_is_explained():
    assert "compiled to slower code" in str(replace(RESULT, value=cost(1.0)))
    assert "compiled to slower code" not in str(RESULT)


@given(st.text(st.sampled_from("<>&$\x1b\n\r\u202e傾aσ")))
def test_a_site_name_stays_text(name):
    result = replace(RESULT, sites=(SiteCost((f"<script>\x1b{name}",), cost(1), 1.0),))
    assert "&lt;script&gt;" in result._repr_html_()
    assert "<script" not in result._repr_html_()
    assert all(c == "\n" or c.isprintable() for c in str(result))


def test_a_costly_gradient_is_a_finding_that_names_the_site():
    [finding] = slow_backward(cost(1e-4), cost(43e-4), SITES, 4, forward=False)
    assert (finding.kind, finding.sites) == ("slow-backward", ("y",))
    assert "43×" in finding.message


def test_in_forward_mode_the_advice_is_reverse_mode():
    [finding] = slow_backward(cost(1e-4), cost(43e-4), (), 50, forward=True)
    assert "each of the 50 parameters" in finding.message


@pytest.mark.parametrize(("value", "gradient"), [(1e-3, 5e-3), (5e-8, 2e-6)])
def test_a_usual_ratio_or_a_tiny_gradient_is_no_finding(value, gradient):
    assert slow_backward(cost(value), cost(gradient), SITES, 4, forward=False) == ()


@pytest.mark.parametrize(
    ("others", "winner"),
    [
        ([row("b", 0.5)], "b"),
        ([row("b", 2.0)], "first"),
        ([row("b", 0.5, stderr=0.2)], None),
        ([row("b", 0.5, stderr=math.inf)], None),
        ([row("b", 0.95)], None),
        ([row("b", 1.05), row("c", 3.0)], None),
        ([row("b", 0.5), row("c", 0.49)], "c"),
        ([row("b", 0.1, status="differs"), row("c", 0.5)], "c"),
        ([row("b", 0.1, status="unchecked")], None),
    ],
)
def test_a_winner_agrees_with_the_first_row_and_is_beyond_the_noise(others, winner):
    best, _ = pick_winner([row("first", 1.0), *others])
    assert (best and best.name) == winner
