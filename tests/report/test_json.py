"""`Report.to_json`, whose format is kept."""

import json

import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import init_to_value
from numpyro.infer.reparam import LocScaleReparam

import leapwatch as lw
from leapwatch._report.report import Kind
from tests import STORED

MATRIX = {("a", "b"): np.array([[1.0, 0.5], [0.5, np.inf]])}
START = init_to_value(values={"a": jnp.ones(2)})
REPORT = lw.Report(
    findings=(
        lw.Finding(
            Kind.FUNNEL, "A funnel.", ("θ", "τ"), (np.int64(2),), reparam={"θ": LocScaleReparam(0)}
        ),
        lw.Finding(Kind.STUCK_CHAIN, "Stuck.", chains=(1,), fix={"init_strategy": START}),
        lw.Finding(
            Kind.CORRELATION,
            "A ridge.",
            ("a", "b"),
            fix={
                "dense_mass": [("a", "b")],
                "inverse_mass_matrix": MATRIX,
                "adapt_mass_matrix": False,
            },
        ),
    ),
    bottleneck="geometry",
    summary=("Do not trust these draws.",),
    trustworthy=False,
)


def test_every_field_of_format_1_is_still_written():
    stored = json.loads((STORED / "report_format_1.json").read_text(encoding="utf-8"))
    now = json.loads(REPORT.to_json())
    for then, finding in zip(stored.pop("findings"), now["findings"], strict=True):
        assert then.items() <= finding.items()
    assert stored.items() <= now.items()


def test_an_empty_report_has_every_field():
    empty = {"trustworthy": None, "bottleneck": None, "summary": [], "findings": []}
    assert json.loads(lw.Report().to_json()) == {"format_version": 1, **empty}


@given(st.text(), st.floats())
def test_any_name_and_number_give_strict_json_in_ascii(name, number):
    finding = lw.Finding(Kind.SCALE, name, (name,), fix={"step_size": np.float64(number)})
    written = lw.Report((finding,)).to_json()
    read = json.loads(written)["findings"][0]
    assert written.isascii()
    assert read["sites"] == [name]
    assert read["fix"] == {"step_size": number if np.isfinite(number) else None}
