"""What the bar shows in a terminal, a log and a notebook."""

import io
import re

import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import infer

import leapwatch as lw
from leapwatch._display.bar import Bar
from leapwatch._display.lines import Row
from leapwatch._display.screens import Log
from tests.models.small import KEY, bowl
from tests.terminal import Terminal

TIMING = lw.Timing(
    gradient=lw.Estimate(51e-6, 0.0, 1000, True),
    iteration=lw.Estimate(31 * 51e-6, 0.0, 100, True),
    compile_seconds=500.0,
)


class FakeScreen:
    def __init__(self):
        self.lines, self.said = [], []

    def width(self):
        return 79

    def draw(self, lines, phase):
        self.lines = list(lines)

    def say(self, sentence):
        self.said.append(sentence.replace("\n", " "))

    def close(self):
        pass


def progress(iteration, chain=0, phase="sampling", rows=10, moving=True, **stats):
    draws = {"x": np.arange(rows) + iteration * 100.0 if moving else np.ones(rows)}
    stats = {k: np.broadcast_to(v, rows) for k, v in {"diverging": False, **stats}.items()}
    return lw.Progress(chain, phase, iteration, 2000, TIMING, draws, {}, stats)


@pytest.fixture
def shown(fake_clock):
    def show(*news, chains=1):
        screen = FakeScreen()
        bar = Bar(screen, chains, 2000)
        for each in news:
            fake_clock.advance(1)
            bar(each)
        return screen, bar

    return show


def test_a_line_reads_as_documented():
    row = Row("0 warmup", 840, 2000, 3.0, 4.0, TIMING, ("0 div",))
    expected = "0 warmup  42%|██▌   | 840/2000 [00:03<00:04] 51 µs/grad × 31 = 1.6 ms/it, 0 div"
    assert row.fit(79) == expected


@given(st.integers(27, 200), st.integers(0, 10**9))
def test_a_line_fits_and_the_timing_is_the_last_thing_cut(width, done):
    notes = ("12 div", "100% max depth", "57% wasted")
    line = Row("10 sample", done, 10**9, 1e5, 1e6, TIMING, notes).fit(width)
    assert len(line) <= width
    assert "51 µs/grad × 31 = 1.6 ms/it" in line


def test_the_time_remaining_leaves_compilation_out(shown):
    screen, _ = shown(progress(100))
    assert "<00:03]" in screen.lines[0]


def test_a_long_compilation_shows_its_seconds(fake_clock):
    screen = FakeScreen()
    bar = Bar(screen, 1, 10)
    bar.stage("compiling")
    fake_clock.advance(42)
    bar._draw_stage()
    bar.close()
    assert screen.lines == ["compiling... 42 s"]


def test_the_cost_is_said_once_when_it_settles(shown):
    screen, _ = shown(progress(10), progress(20))
    assert screen.said == ["A gradient takes 51 µs, the sampler's own work included."]


def test_the_share_at_the_depth_cap_is_shown(shown):
    screen, _ = shown(progress(10, reached_max_treedepth=np.arange(10) < 3))
    assert screen.lines[0].endswith("0 div, 30% max depth")


def test_past_eight_chains_a_summary_and_the_slowest_few_are_shown(shown):
    screen, _ = shown(*(progress(100 - chain, chain) for chain in range(9)), chains=9)
    assert [line.split()[0] for line in screen.lines] == ["9", "8", "7", "6", "5"]
    assert screen.lines[0].startswith("9 chains")
    assert len(shown(progress(1), chains=8)[0].lines) == 8


def test_a_dead_chain_is_warned_of_once_and_never_looks_like_good_news(shown):
    screen, bar = shown(*(progress(100 * i, rows=100, moving=False) for i in (1, 2, 3)))
    assert "STUCK" in screen.lines[0]
    assert len(screen.said) == 1
    assert "chain 0 has stopped moving" in screen.said[0]
    bar.finish(TIMING, None)
    assert "Do not trust this run" in screen.said[-1]


def test_a_collapsed_step_size_is_warned_of_once(shown):
    screen, _ = shown(progress(10, step_size=1e-9), progress(20, step_size=1e-9))
    assert [said for said in screen.said if "collapsed to 1.0e-09" in said] == screen.said
    assert len(screen.said) == 1


def test_a_chunk_that_takes_far_too_long_is_warned_of_once(shown):
    screen, bar = shown(progress(10))
    for seconds in (2, 40, 50):
        bar.waiting(0, seconds)
    assert len(screen.said) == 2
    assert "no result for 40 s; a gradient usually takes 51 µs" in screen.said[1]


def test_a_log_gets_a_plain_line_at_each_phase_and_every_30_s(fake_clock):
    stream = io.StringIO()
    bar = Bar(Log(stream), 1, 2000)
    for i in range(1, 101):
        fake_clock.advance(1)
        bar(progress(20 * i, phase="warmup" if i <= 50 else "sampling"))
    bar.finish(TIMING, None)
    assert re.findall(r"(\d+)/2000", stream.getvalue()) == ["20", "620", "1020", "1620", "2000"]
    assert stream.getvalue().replace("\n", "").isprintable()


def test_a_short_runs_log_does_not_repeat_its_last_line(fake_clock):
    stream = io.StringIO()
    bar = Bar(Log(stream), 1, 2000)
    bar(progress(2000))
    bar.finish(TIMING, None)
    assert stream.getvalue().count("2000/2000") == 1


def sample(**options):
    kernel = infer.BarkerMH(potential_fn=bowl)
    mcmc = lw.MCMC(kernel, num_warmup=200, num_samples=200, num_chains=2, **options)
    mcmc.run(KEY, init_params=jnp.ones((2, 3)))
    return mcmc


def test_a_terminal_is_left_with_a_line_a_chain_and_where_the_time_went(monkeypatch):
    monkeypatch.setenv("CI", "true")
    with Terminal().attached() as terminal:
        sample()
    bars = [line for line in terminal.lines if "%|" in line]
    assert [line[:13] for line in bars] == ["0 sample 100%", "1 sample 100%"]
    assert len({line.rindex("|") for line in bars}) == 1
    assert all("/grad × 1 = " in line for line in bars)
    parts = "initialising .*, compiling .*, warmup .*, sampling .*, storing"
    assert re.search(f"A gradient took .*{parts}", " ".join(terminal.lines))
    assert b"initialising..." in terminal.raw
    assert b"compiling..." in terminal.raw
    assert terminal.is_tidy


def test_a_model_that_raises_leaves_the_terminal_tidy():
    def broken():
        raise KeyError("no such column")

    with Terminal().attached() as terminal, pytest.raises(KeyError, match="no such column"):
        lw.MCMC(infer.NUTS(broken), num_warmup=1, num_samples=1).run(KEY)
    assert terminal.is_tidy


def test_without_a_bar_nothing_is_printed_and_all_is_still_measured(capfd):
    assert sample(progress_bar=False).timing.gradient.seconds > 0
    assert tuple(capfd.readouterr()) == ("", "")


CELL = """
import jax, numpyro, leapwatch as lw
kernel = numpyro.infer.BarkerMH(potential_fn=lambda x: x**2)
mcmc = lw.MCMC(kernel, num_warmup=200, num_samples=200, num_chains=2)
mcmc.run(jax.random.key(0), init_params=jax.numpy.ones(2))
"""


@pytest.mark.parametrize("setup", ["import ipywidgets", "sys.modules['ipywidgets'] = None"])
def test_a_notebook_shows_the_bars_with_and_without_widgets(setup):
    notebook = nbformat.v4.new_notebook()
    notebook.cells.append(nbformat.v4.new_code_cell(f"import sys; {setup}{CELL}"))
    nbclient.execute(notebook)
    outputs = notebook.cells[0].outputs
    (live,) = [out.data["text/plain"] for out in outputs if out.output_type == "display_data"]
    assert [line[:13] for line in live.splitlines()] == ["0 sample 100%", "1 sample 100%"]
    printed = "".join(out.get("text", "") for out in outputs)
    assert "A gradient took" in printed
    assert "\r" not in printed
