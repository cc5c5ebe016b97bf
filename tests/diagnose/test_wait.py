"""The bottleneck line, for each part of the wait that can be the largest."""

import dataclasses

import jax
import numpy as np
import pytest

import leapwatch as lw
from tests.models import noise
from tests.models.traces import CALM, normal, ridge, timing, trace

CACHE = 'jax.config.update("jax_compilation_cache_dir"'


def judged(spent, covariance=((1.0,),), steps=7, **attrs):
    stats = CALM | {"n_steps": np.full((4, 300), steps), "energy": noise(0, 4, 300)}
    stats["reached_max_treedepth"] = CALM["diverging"]
    source = trace(*normal(covariance), stats=stats, timing=spent, **{"sampler": "NUTS"} | attrs)
    report = lw.diagnose(source)
    return report.bottleneck, next(line for line in report.summary if "Bottleneck" in line)


@pytest.fixture(autouse=True)
def _no_cache(monkeypatch):
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", None)


def test_a_few_seconds_of_compiling_are_the_bottleneck_of_a_quick_run():
    bottleneck, line = judged(timing(1e-6, sampling=0.5, compile=4.5))
    assert bottleneck == "compile"
    assert line.startswith("Bottleneck: compile. 90% of the wait was start-up, with 4.5 s of comp")
    assert CACHE in line


def test_the_cure_is_the_one_that_the_run_has(monkeypatch):
    spent = timing(1e-6, sampling=0.5, compile=4.5)
    assert judged(spent, tuned=1)[1].endswith("went to tracing and loading.")
    tuned = judged(dataclasses.replace(spent, compilations=1), tuned=1, loop_kept=1)[1]
    assert ("the next fit of this model skips that" in tuned, CACHE in tuned) == (True, False)
    assert "JAX" not in judged(spent, sampler="nutpie.nuts")[1]
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", "somewhere")
    assert CACHE not in judged(spent)[1]


def test_start_up_is_named_beside_a_finding_and_in_a_short_wait():
    bottleneck, line = judged(timing(1e-6, sampling=0.5, compile=4.5), ridge(), steps=200)
    assert (bottleneck, "90% of the wait was start-up" in line) == ("geometry", True)
    bottleneck, line = judged(timing(1e-6, sampling=0.1, compile=0.4))
    assert (bottleneck, "80% of the wait was start-up" in line) == (None, True)


def test_storing_is_named_where_it_is_the_largest_part():
    spent = dataclasses.replace(timing(1e-6, sampling=1, compile=3), postprocess_seconds=12)
    bottleneck, line = judged(spent)
    assert bottleneck is None
    assert line.startswith("Bottleneck: storing. 75% of the wait was storing.")


def test_a_short_wait_that_was_mostly_sampling_has_no_bottleneck():
    expected = "Bottleneck: none found. Warmup and sampling took only 3.0 s."
    assert judged(timing(1e-6, sampling=3, compile=2.5)) == (None, expected)


def test_the_sampler_is_not_blamed_for_time_that_was_not_measured():
    assert judged(timing(8e-6, sampling=60))[1] == (
        "Bottleneck: none found. Each evaluation takes 8.0 µs. The model's part of that was not "
        "measured."
    )
