import io
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import HMC

import leapwatch as lw
from leapwatch._compat.arviz import groups_of, make_trace
from leapwatch._plots.api import plot_gradient_norm, plot_gradients, plot_timing, plot_trajectory
from leapwatch._replay.api import replay
from leapwatch._report.text import duration
from leapwatch._timing.storage import timing_to_json
from tests import ROOT
from tests.models import traces

ODD = r"a<b&$\nope$"
WARMUP, DRAWS, THINNING = 40, 60, 2


def model():
    numpyro.sample(ODD, dist.Normal(0, 1))
    with numpyro.plate("city", 3):
        x = numpyro.sample("x", dist.Normal(0, 2))
    numpyro.factor("wall", jnp.where(x[0] > 2, -jnp.inf, 0.0))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def mcmc():
    kernel = HMC(model, trajectory_length=2.0, step_size=0.4, adapt_step_size=False)
    sizes = {"num_warmup": WARMUP, "num_samples": DRAWS * THINNING, "thinning": THINNING}
    mcmc = lw.MCMC(kernel, num_chains=2, progress_bar=False, **sizes)
    mcmc.run(jax.random.key(0))
    return mcmc


@pytest.fixture(scope="module")
def trace(mcmc):
    return lw.to_arviz(mcmc, coords={"city": ["Oslo", "Rome", "$Lima$"]})


@pytest.fixture
def groups(trace):
    return {name: group.copy(deep=True) for name, group in groups_of(trace).items()}


def titles(figure):
    return [axes.get_title() or axes.get_title("left") for axes in figure.axes]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def marked(axes, marker):
    return np.concatenate([line.get_xydata() for line in axes.lines if line.get_marker() == marker])


def rendered_text(figure):
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return [text.strip() for text in ElementTree.fromstring(svg.getvalue()).itertext()]


def test_timing_shows_the_stages_and_both_factors(mcmc, groups):
    figure = plot_timing(mcmc)
    stages, cost, work = figure.axes
    names = ("init", "compile", "warmup", "sampling", "postprocess")
    seconds = [getattr(mcmc.timing, f"{name}_seconds") for name in names]
    assert [bar.get_width() for bar in stages.patches] == seconds
    both = xr.concat([groups["warmup_sample_stats"], groups["sample_stats"]], "draw")
    each = both["perf_counter_diff"] / both["n_gradients"]
    for chain in range(2):
        np.testing.assert_allclose(cost.lines[chain].get_ydata(), each[chain])
        # Five steps an iteration, however many iterations go to a draw.
        np.testing.assert_array_equal(work.lines[chain].get_ydata(), 5)
    assert work.lines[0].get_xdata()[[0, WARMUP, -1]].tolist() == [1, 42, 160]
    stats = groups["sample_stats"]
    mean = duration(float(stats["perf_counter_diff"].sum() / stats["n_gradients"].sum()))
    assert f"Seconds per gradient: {mean} while sampling" in rendered_text(figure)
    assert legend(figure) == ["chain 0", "chain 1", "warmup"]


def test_a_long_run_is_binned_by_totals(groups):
    stats = groups["sample_stats"].isel(draw=np.arange(400) % 2).assign_coords(draw=range(400))
    stats["n_gradients"].values[:] = np.tile([2, 18], 200)
    stats["perf_counter_diff"].values[:] = 1.0
    _, cost, work = plot_timing(make_trace({"sample_stats": stats}, {})).axes
    np.testing.assert_allclose(cost.lines[0].get_ydata(), np.full(100, 0.1))
    np.testing.assert_allclose(work.lines[0].get_ydata(), 10 / THINNING)


def test_a_sampler_that_counts_nothing_gets_seconds_per_iteration(groups):
    stats = groups["sample_stats"].drop_vars("n_gradients")
    _, cost = plot_timing(make_trace({"sample_stats": stats}, {}), coords={"chain": 1}).axes
    assert cost.get_title("left").startswith("Seconds per iteration")
    (line,) = cost.lines
    np.testing.assert_allclose(line.get_ydata(), stats["perf_counter_diff"][1] / THINNING)


def test_gradients_are_drawn_against_positions_with_divergences_marked(trace, groups):
    figure = plot_gradients(trace, var_names="x", coords={"city": "Rome", "chain": [1]})
    (axes,) = figure.axes
    assert titles(figure) == ["x[Rome]"]
    x = groups["unconstrained_posterior"]["x"].values[1, :, 1]
    np.testing.assert_allclose(axes.collections[0].get_offsets(), np.c_[x, -x / 4], rtol=1e-5)
    stats = groups["sample_stats"].isel(chain=1)
    diverged, total = stats["diverging"].values, int(stats["n_divergences"].sum())
    assert 0 < diverged.sum() < total
    np.testing.assert_array_equal(marked(axes, "x")[:, 0], x[diverged])
    assert f"{total} divergences, {total - diverged.sum()} thinned out" in legend(figure)
    (x0, y0), (x1, y1) = axes.lines[-1].get_xydata()
    assert (y1 - y0) / (x1 - x0) == pytest.approx(-1 / x.var(), rel=1e-5)


@pytest.mark.parametrize(
    ("var_names", "count"), [(None, 4), ("~x", 1), ([f"~{ODD}"], 3), (["x", ODD, "~x"], 1)]
)
def test_var_names_choose_and_negate(trace, var_names, count):
    assert len(plot_gradients(trace, var_names=var_names).axes) == count


def test_names_and_labels_stay_text(mcmc, trace):
    assert {ODD, "x[$Lima$]"} <= set(
        rendered_text(plot_gradients(trace, coords={"city": "$Lima$"}))
    )
    assert ODD in rendered_text(plot_trajectory(mcmc, draw=0, var_names=ODD))
    assert f"Norm of the gradient over {ODD}" in rendered_text(
        plot_gradient_norm(trace, var_names=ODD)
    )


def test_a_large_model_is_capped_and_every_site_gets_a_turn(groups):
    for name in ("gradients", "unconstrained_posterior"):
        wide = groups[name].isel(city=np.zeros(5000, int)).assign_coords(city=range(5000))
        groups[name] = wide[["x", ODD]].rename({ODD: "scale"})
    with pytest.warns(UserWarning, match="Only 3 of 5001 parameters.*max_panels") as caught:
        figure = plot_gradients(make_trace(groups, {}), max_panels=3)
    assert caught[0].filename == __file__
    assert titles(figure) == ["x[0]", "x[1]", "scale"]
    assert figure.get_suptitle() == "3 of 5001 parameters"


def test_frozen_and_non_finite_values_are_drawn_and_counted(groups):
    groups["unconstrained_posterior"]["x"].values[:] = 1.0
    groups["gradients"]["x"].values[0, :3] = np.nan
    groups["sample_stats"]["gradient_norm"].values[:] = np.inf
    del groups["warmup_sample_stats"]
    broken = make_trace(groups, {})
    figure = plot_gradients(broken, var_names="x", coords={"city": "Oslo"})
    assert "x[Oslo] (3 not finite)" in rendered_text(figure)
    assert "Norm of the gradient (120 not finite)" in rendered_text(plot_gradient_norm(broken))


def test_gradient_norm_runs_through_warmup_with_a_row_for_each_chain(mcmc, groups):
    figure = plot_gradient_norm(mcmc)
    assert [axes.get_ylabel() for axes in figure.axes] == ["chain 0", "chain 1"]
    warm, sampled = (line for line in figure.axes[1].lines if line.get_marker() != "x")
    stats = groups["sample_stats"]
    np.testing.assert_array_equal(
        warm.get_ydata(), groups["warmup_sample_stats"]["gradient_norm"][1]
    )
    np.testing.assert_array_equal(sampled.get_ydata(), stats["gradient_norm"][1])
    iterations = WARMUP + THINNING * (1 + np.flatnonzero(stats["diverging"].values[1]))
    np.testing.assert_array_equal(marked(figure.axes[1], "x")[:, 0], iterations)


def test_gradient_norm_over_a_part(trace, groups):
    coords = {"city": ["Oslo", "Rome"], "draw": slice(10, 19)}
    figure = plot_gradient_norm(trace, var_names="x", coords=coords)
    line = figure.axes[0].lines[0]
    wanted = np.linalg.norm(groups["gradients"]["x"].values[0, 10:20, :2], axis=1)
    np.testing.assert_allclose(line.get_ydata(), wanted, rtol=1e-5)
    assert line.get_xdata()[0] == WARMUP + 11 * THINNING
    assert titles(figure)[0] == "Norm of the gradient over part of x"


def test_many_chains_share_a_row(groups):
    stats = groups["sample_stats"].isel(chain=np.zeros(30, int)).assign_coords(chain=range(30))
    (axes,) = plot_gradient_norm(make_trace({"sample_stats": stats}, {})).axes
    assert axes.get_ylabel() == "30 chains"


def test_trajectory_shows_energy_and_position_with_start_and_choice(mcmc, groups):
    draw = int(groups["sample_stats"]["acceptance_rate"].values[1].argmax())
    path = replay(mcmc, chain=1, draw=draw)
    for figure in (
        plot_trajectory(mcmc, chain=1, draw=draw, var_names="x", coords={"city": 2}),
        plot_trajectory(path, var_names="x", coords={"city": 2}),
    ):
        energy, position = figure.axes
        np.testing.assert_array_equal(energy.lines[0].get_ydata(), path["stats"]["energy_error"])
        np.testing.assert_array_equal(position.lines[0].get_ydata(), path["position"]["x"][:, 2])
        drawn = groups["posterior"]["x"].values[1, draw, 2]
        np.testing.assert_allclose(marked(position, "*"), [[5, drawn]], atol=1e-4)
        assert marked(energy, "o").tolist() == [[0, 0]]
        assert figure.get_suptitle() == f"Chain 1, draw {draw}: 5 steps of 0.4"


def test_a_divergent_trajectory_says_where_and_why(mcmc):
    path = replay(mcmc, divergence=0)
    path.attrs["matches_run"] = 0
    figure = plot_trajectory(path, var_names="x", coords={"city": 0})
    step, text = path.attrs["divergent_step"], rendered_text(figure)
    assert f"Diverged at step {step}: the log-density is not finite" in text
    assert "This replay is not the path that the run took" in text
    assert marked(figure.axes[0], "x")[0, 0] == step
    assert marked(figure.axes[1], "x")[0, 1] > 2


def test_a_plain_mcmc_has_gradients_but_no_timing():
    kernel = HMC(potential_fn=lambda z: z**2, num_steps=2, trajectory_length=None, step_size=0.5)
    plain = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=10, progress_bar=False)
    plain.run(jax.random.key(0), init_params=np.float32(1))
    z = np.asarray(plain.get_samples())
    dots = plot_gradients(plain).axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(dots, np.c_[z, -2 * z])
    np.testing.assert_allclose(plot_gradient_norm(plain).axes[0].lines[0].get_ydata(), abs(2 * z))
    with pytest.raises(ValueError, match=r"no timed iterations.*leapwatch\.MCMC"):
        plot_timing(plain)


def test_a_run_that_is_still_in_warmup(groups):
    for name in ("posterior", "sample_stats", "gradients", "unconstrained_posterior"):
        groups[name] = groups[name].isel(draw=slice(0))
    early = make_trace(groups, {})
    assert titles(plot_timing(early))[2] == "Gradients per iteration: 5.0 in warmup"
    assert len(plot_gradient_norm(early).axes[0].lines[0].get_xdata()) == WARMUP
    with pytest.raises(ValueError, match="no draws after warmup"):
        plot_gradients(early)


def test_a_separate_warmup_is_not_shown_as_free(groups):
    groups["sample_stats"].attrs["leapwatch_timing"] = timing_to_json(lw.Timing(sampling_seconds=2))
    labels = [text.get_text() for text in plot_timing(make_trace(groups, {})).axes[0].texts]
    assert labels[2:4] == ["in an earlier call", "2.0 s (100%)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "y"}, r"var_names has \['y'\], but the sites with a gradient are"),
        ({"var_names": "~y"}, r"var_names has \['y'\]"),
        ({"var_names": ["~x", f"~{ODD}"]}, "leaves nothing to plot"),
        ({"var_names": []}, "leaves nothing to plot"),
        ({"coords": {"town": 0}}, r"coords has \['town'\], but the dimensions here are"),
        ({"coords": {"city": "Bern"}}, "city='Bern', but its labels are.*Oslo"),
        ({"coords": {"draw": slice(900, 999)}}, "coords asks for draw="),
    ],
)
@pytest.mark.parametrize("plot", [plot_gradients, plot_gradient_norm])
def test_a_bad_selection_is_explained_and_leaves_no_figure(trace, plot, options, message):
    with pytest.raises(ValueError, match=message):
        plot(trace, **options)
    assert not plt.get_fignums()


def test_what_a_plot_lacks_is_named(mcmc, trace, groups):
    bare = make_trace({"posterior": groups["posterior"]}, {})
    for call, message in [
        (lambda: plot_timing(bare), "no timed iterations"),
        (lambda: plot_gradient_norm(bare), "no gradients"),
        (lambda: plot_gradients(lw.to_arviz(mcmc, gradients=False)), "no stored gradients"),
        (
            lambda: plot_gradients(trace, max_panels=0),
            "max_panels must be an integer of at least 1",
        ),
        (lambda: plot_trajectory(trace, draw=0), "Only a leapwatch.MCMC keeps the model"),
        (lambda: plot_trajectory(replay(mcmc, draw=0), draw=1), "one transition already"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="or a checkpoint, not dict"):
        plot_gradients({})


@pytest.mark.parametrize("plot", [plot_timing, plot_gradients, plot_gradient_norm, plot_trajectory])
def test_missing_matplotlib_says_how_to_install_it(monkeypatch, trace, plot):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot(trace)


def test_by_default_the_blamed_sites_are_shown_and_a_funnel_against_its_scale():
    x, g = traces.hierarchy(size=2)
    more = traces.normal(np.eye(1), ["other"], seed=5)
    figure = plot_gradients(traces.trace(more[0] | x, more[1] | g))
    titles = [axes.get_title() for axes in figure.axes]
    assert titles[0] == "Funnel"
    assert "other" not in titles
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == (
        "unconstrained log_tau",
        "theta[0]",
    )


def test_a_long_run_is_drawn_with_few_points_and_early_warmup_flattens_nothing():
    x, g = traces.normal(np.eye(1), "a", chains=2, draws=100_000)
    norms = np.abs(g["a"]) + 1
    norms[1, 77_777] = 15
    groups = groups_of(traces.trace(x, g, stats={"gradient_norm": norms}))
    groups["warmup_sample_stats"] = traces.dataset(
        {"gradient_norm": np.tile(np.r_[1e12, np.ones(99)], (2, 1))}
    )
    source = make_trace(groups, {})
    assert len(plot_gradients(source).axes[0].collections[0].get_offsets()) <= 8000
    axes = plot_gradient_norm(source).axes[1]
    assert max(len(line.get_ydata()) for line in axes.lines) <= 4000
    assert max(line.get_ydata().max(initial=0) for line in axes.lines[2:]) == 15
    assert axes.get_ylim()[1] < 20


def test_a_notebook_shows_a_figure_once_whether_or_not_it_is_the_cells_value(monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    setup = "import leapwatch as lw; from tests.models.traces import *; t = trace(*normal([[1]]))"
    cells = [
        f"{setup}\nlw.plot_gradients(t)",
        "lw.plot_gradients(t)",
        "figure = lw.plot_gradients(t)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=ROOT)
    assert [
        sum("image/png" in out.get("data", ()) for out in cell.outputs) for cell in notebook.cells
    ] == [1, 1, 1]
