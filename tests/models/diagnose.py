"""Runs with one known fault each, and healthy ones, for the tests and benchmarks of `diagnose`."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, sample
from numpyro.infer import HMC, NUTS, init_to_median, init_to_value
from numpyro.infer.reparam import LocScaleReparam

import leapwatch as lw
from leapwatch._compat.jax import enable_x64
from tests.models import check, noise


@dataclass(frozen=True)
class Case:
    """A run, the top finding that it should get, and how to follow advice that has no `fix`.

    Attributes:
        sites: Those that may lead the finding; empty where no site is at fault.
        from_trace: Diagnose the trace alone, as the model would let `check` name the fault.
        truth: Whether some draws, by site, are from the posterior that was meant.
    """

    model: Callable
    kind: str | None = None
    sites: tuple = ()
    options: dict = field(default_factory=dict)
    cure: Callable | None = None
    args: tuple = ()
    kernel: type = NUTS
    chains: int = 4
    warmup: int = 500
    draws: int = 500
    starts: dict | None = None
    x64: bool = False
    from_trace: bool = False
    tune: bool = False
    truth: Callable | None = None

    def runs(self, seeds):
        """One MCMC, run again for each seed, so that it compiles once."""
        with enable_x64(True) if self.x64 else contextlib.nullcontext():
            mcmc = lw.MCMC(
                self.kernel(self.model, **self.options),
                num_warmup=self.warmup,
                num_samples=self.draws,
                num_chains=self.chains,
                chain_method="sequential",
                progress_bar=False,
                tune=self.tune,
            )
            for seed in seeds:
                mcmc.run(jax.random.key(seed), *self.args, init_params=self.starts)
                yield mcmc

    def run(self, seed=0):
        (mcmc,) = self.runs([seed])
        return mcmc

    def diagnose(self, mcmc):
        return lw.diagnose(lw.to_arviz(mcmc) if self.from_trace else mcmc, progress_bar=False)

    def is_answered_by(self, report):
        if not report.findings or report.findings[0].kind != self.kind:
            return False
        return not self.sites or next(iter(report.findings[0].sites), None) in self.sites

    def following(self, finding):
        """The same case, with the finding's advice taken."""
        if finding.reparam:
            return replace(self, model=handlers.reparam(self.model, finding.reparam))
        if finding.fix:
            return replace(self, options={**self.options, **finding.fix}, starts=None)
        return self.cure(self, finding)


def covers(site, value):
    """Whether the site's mean is near the value that made the data, in sds and in its own size."""

    def check(draws):
        gap = abs(draws[site].mean() - value)
        return bool(gap < min(4 * draws[site].std(), max(abs(value), 1) / 2))

    return check


def straddles(site, low=0.1):
    """Whether an angle has draws on both sides of its seam."""
    return lambda draws: bool(low < np.mean(np.sin(draws[site]) > 0) < 1 - low)


def in_float64(case, finding):
    return replace(case, x64=True)


def run_longer(case, finding):
    draws = re.search(r"about ([\d,]+) a chain", finding.message)[1]
    return replace(case, draws=int(draws.replace(",", "")))


def rewritten(**change):
    return lambda case, finding: replace(case, model=partial(case.model, **change))


def spike():
    x = sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    wide, narrow = dist.Normal(8, 1).log_prob(x), dist.Normal(0, 1e-7).log_prob(x)
    numpyro.factor("mixture", jnp.logaddexp(wide, narrow - 20))


def sharp_regression():
    x = noise(1, 200)
    slope = sample("slope", dist.Normal(0, 1))
    offset = sample("offset", dist.Normal(0, 1))
    sample("y", dist.Normal(offset + slope * x, 0.1), obs=0.5 * x + 0.1 * noise(2, 200))


def timestamp():
    onset = sample("onset", dist.Normal(1.7e9, 1000))
    drift = sample("drift", dist.Normal(0, 1))
    sample("seen", dist.Normal(onset, 100), obs=1.7e9 + 100 * noise(3, 10))
    sample("y", dist.Normal(drift, 1), obs=noise(4, 5))


def weighing():
    truth = np.array([3.0, 4e5, 12.0])
    mass = sample("mass", dist.Normal(truth, 1))
    sample("y", dist.Normal(mass, 0.1), obs=truth + 0.1 * noise(5, 10, 3))


def trend():
    year = np.arange(60.0, 90.0)
    intercept = sample("intercept", dist.Normal(0, 100))
    slope = sample("slope", dist.Normal(0, 10))
    sigma = sample("sigma", dist.HalfNormal(5))
    sample("y", dist.Normal(intercept + slope * year, sigma), obs=0.3 * year + 2 * noise(6, 30))


def crossed_effects():
    rows = sample("rows", dist.Normal(0, 3).expand([6, 1]))
    columns = sample("columns", dist.Normal(0, 3).expand([5]))
    sample("unrelated", dist.Gamma(5, 1).expand([3]))
    sample("y", dist.Normal(rows + columns, 0.2), obs=noise(7, 6, 1) + 0.2 * noise(8, 6, 5))


def tiny_ridge():
    x = 300 * (1 + 0.05 * noise(9, 50, 3))
    beta = sample("beta", dist.Normal(0, 0.01).expand([3]))
    level = sample("level", dist.Normal(0, 1))
    sample("y", dist.Normal(x @ beta, 0.1), obs=x.sum(1) / 300 + 0.1 * noise(10, 50))
    sample("z", dist.Normal(level, 1), obs=noise(11, 4))


def neal():
    v = sample("v", dist.Normal(0, 3))
    sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]))


EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools():
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", 8):
        theta = sample("theta", dist.Normal(mu, tau))
        sample("y", dist.Normal(theta, ERRORS), obs=EFFECTS)


def income():
    dollars = 3000 * noise(12, 100)
    per_dollar = sample("per_dollar", dist.Normal(0, 1))
    base = sample("base", dist.Normal(0, 5))
    sample("y", dist.Normal(base + per_dollar * dollars, 1), obs=dollars / 5000 + noise(13, 100))


def mixed_units():
    sample("grams", dist.Normal(0, 60))
    sample("shares", dist.Beta(4, 4).expand([10]))


def soft_wall():
    load = sample("load", dist.Normal(0, 1))
    sample("other", dist.Normal(0, 1).expand([3]))
    numpyro.factor("limit", -300 * jnp.maximum(load - 1, 0) ** 2)


def no_events():
    log_rate = sample("log_rate", dist.Normal(0, 10))
    sample("spare", dist.Normal(0, 1))
    sample("events", dist.Poisson(jnp.exp(log_rate)).expand([20]), obs=np.zeros(20, int))


def negative_variance(positive=False):
    prior = dist.TruncatedNormal(0.3, 1, low=0) if positive else dist.Normal(0.3, 1)
    variance = sample("variance", prior)
    sample("y", dist.Normal(0, 1 + jnp.sqrt(variance)), obs=noise(14, 10))


def unguarded_branch(guard=False):
    dose = sample("dose", dist.Normal(1, 1))
    root = jnp.sqrt(jnp.where(dose > 0, dose, 1) if guard else dose)
    sample("y", dist.Normal(jnp.where(dose > 0, dose * root, 0), 2), obs=noise(15, 3))


def wide_normal(size=100):
    sample("x", dist.Normal(0, np.linspace(0.5, 2, size)))


def waiting_times():
    shape = sample("shape", dist.Gamma(2, 0.5))
    rate = sample("rate", dist.Gamma(2, 0.5))
    sample("y", dist.Gamma(shape, rate), obs=np.random.default_rng(17).gamma(1, 1, 40))


def unknown_signs(positive=False):
    prior = dist.HalfNormal(2) if positive else dist.Normal(0, 2)
    loading = sample("loading", prior.expand([4]))
    sample("nuisance", dist.Normal(0, 1))
    sample("y", dist.Normal(loading**2, 0.5), obs=2 + 0.5 * noise(16, 20, 4))


def counts():
    rate = sample("rate", dist.Gamma(2, 1))
    sample("y", dist.Poisson(rate), obs=np.array([3, 1, 4, 1, 5]))


def stopped_gradient(stop=True):
    mean = sample("mean", dist.Normal(0, 1))
    sample("free", dist.Normal(0, 1).expand([2]))
    sample("y", dist.Normal(jax.lax.stop_gradient(mean) if stop else mean, 1.5), obs=2.0)


def threshold(smooth=False):
    level = sample("level", dist.Normal(0, 1))
    sample("width", dist.LogNormal(0, 0.5))
    above = jax.nn.sigmoid(4 * level) if smooth else level > 0
    sample("alarm", dist.Bernoulli(0.2 + 0.6 * above), obs=1)


def tide(step, error, centred):
    """A random walk that is seen with an error, written either way."""
    seen = np.cumsum(step * noise(50, 90)) + error * noise(51, 90)
    drift = sample("drift", dist.HalfNormal(0.5))
    if centred:
        level = sample("level", dist.GaussianRandomWalk(drift, 90))
    else:
        level = jnp.cumsum(drift * sample("steps", dist.Normal().expand([90])))
    sample("seen", dist.Normal(level, error), obs=seen)


def quiz():
    skill = noise(52, 50)
    right = noise(53, 16, 50) < 0.6 * np.exp(0.1 * noise(54, 16, 1)) * skill
    centre, spread = sample("centre", dist.Normal()), sample("spread", dist.HalfNormal())
    sharpness = sample("sharpness", dist.LogNormal(centre, spread).expand([16, 1]))
    skills = sample("skill", dist.Normal().expand([50]))
    sample("right", dist.Bernoulli(logits=sharpness * skills), obs=right.astype(int))


def smooth_field():
    places = np.linspace(0, 1, 12)
    shape = np.exp(-np.abs(places[:, None] - places) / 0.3)
    height = sample("height", dist.HalfNormal())
    field = sample("field", dist.MultivariateNormal(np.zeros(12), height**2 * shape))
    sample("y", dist.Normal(field, 1), obs=noise(55, 12))


def heavy_tailed_groups():
    width = sample("width", dist.HalfNormal(2))
    effect = sample("effect", dist.StudentT(5, 0, width).expand([10]))
    sample("y", dist.Normal(effect, 2), obs=2 * noise(56, 10))


def well_measured_groups(centred=False):
    mean, spread = sample("mean", dist.Normal(0, 5)), sample("spread", dist.HalfNormal(3))
    if centred:
        effect = sample("effect", dist.Normal(mean, spread).expand([12]))
    else:
        effect = mean + spread * sample("z", dist.Normal().expand([12]))
    sample("y", dist.Normal(effect, 0.05), obs=2 * noise(57, 12))


def detectors(merged=False):
    if merged:
        signal = sample("signal", dist.Normal(0, 4).expand([5]))
    else:
        source = sample("source", dist.HalfNormal(2))
        signal = source * sample("response", dist.Normal(0, 2).expand([5]))
    sample("y", dist.Normal(signal, 0.3), obs=2 + 0.5 * noise(58, 5) + 0.3 * noise(59, 50, 5))


def factors(triangular=False):
    loadings = sample("loadings", dist.Normal().expand([6, 2]))
    if triangular:
        loadings = jnp.tril(loadings, -1) + np.eye(6, 2) * sample(
            "lead", dist.LogNormal().expand([2])
        )
    truth = np.array([[1.5, 0], [0.3, 1.2], [1, 1], [-1, 0.8], [0.5, -1], [1, 0.2]])
    y = noise(60, 300, 2) @ truth.T + 0.5 * noise(61, 300, 6)
    sample("y", dist.LowRankMultivariateNormal(np.zeros(6), loadings, np.full(6, 0.25)), obs=y)


def sparse_logistic():
    x = noise(62, 50, 25)
    overall = sample("overall", dist.HalfCauchy(0.1))
    local = sample("local", dist.HalfCauchy(1).expand([25]))
    beta = overall * local * sample("z", dist.Normal().expand([25]))
    y = 1.8 * noise(63, 50) < 3 * (x[:, 0] - x[:, 1])
    sample("y", dist.Bernoulli(logits=x @ beta), obs=y.astype(int))


def from_check(name, cure=None):
    case = check.FAULTY[name]
    return Case(case.model, case.kind, (case.site,), args=case.args, cure=cure, chains=2)


MEDIAN = {"init_strategy": init_to_median}
FAULTY = {
    "spike": Case(spike, "stuck-chain", ("x",), starts={"x": np.array([8.0, 7.0, 0.0, 9.0])}),
    "fixed step": Case(
        sharp_regression, "stuck-chain", (), {"adapt_step_size": False, "adapt_mass_matrix": False}
    ),
    "timestamp": Case(timestamp, "precision", ("onset",), MEDIAN, in_float64, from_trace=True),
    "weighing": Case(weighing, "precision", ("mass",), MEDIAN, in_float64, from_trace=True),
    "trend": Case(trend, "correlation", ("intercept", "slope")),
    "crossed effects": Case(crossed_effects, "correlation", ("rows", "columns")),
    "Neal's funnel": Case(neal, "funnel", ("x",)),
    "centred schools": Case(schools, "funnel", ("theta",)),
    "centred walk": Case(partial(tide, 0.03, 1, centred=True), "funnel", ("level",)),
    "non-centred walk": Case(
        partial(tide, 0.3, 0.03, centred=False), "funnel", ("steps",), cure=rewritten(centred=True)
    ),
    "log-normal slopes": Case(quiz, "funnel", ("sharpness",)),
    "smooth field": Case(smooth_field, "funnel", ("field",)),
    "heavy-tailed groups": Case(heavy_tailed_groups, "funnel", ("effect",)),
    "well-measured groups": Case(
        well_measured_groups, "funnel", ("z",), cure=rewritten(centred=True)
    ),
    "detectors": Case(detectors, "unidentified", ("source",), cure=rewritten(merged=True)),
    "factors": Case(factors, "unidentified", ("loadings",), cure=rewritten(triangular=True)),
    "horseshoe": Case(sparse_logistic, "divergences"),
    "column against row": from_check("column_against_row"),
    "sudden switch": from_check("sudden_switch"),
    "rounded probabilities": from_check("rounded_probabilities"),
    "separable": replace(from_check("separable"), sites=("level", "tilt")),
    "income": Case(income, "scale", ("per_dollar",)),
    "mixed units": Case(mixed_units, "scale", ("grams",), {"adapt_mass_matrix": False}),
    "regularised ridge": Case(tiny_ridge, "scale", ("beta",), {"dense_mass": True, **MEDIAN}),
    "soft wall": Case(soft_wall, "divergences", ("load",)),
    "no events": Case(no_events, "divergences", ("log_rate",)),
    "negative variance": Case(
        negative_variance,
        "nonfinite-value",
        ("y",),
        {"init_strategy": init_to_value(values={"variance": 0.5})},
        rewritten(positive=True),
    ),
    "unguarded branch": Case(
        unguarded_branch, "nonfinite-gradient", ("dose",), cure=rewritten(guard=True)
    ),
    "shallow trees": Case(wide_normal, "max-depth", (), {"max_tree_depth": 2}),
    "short steps": Case(
        waiting_times, "max-depth", (), {"max_tree_depth": 3, "target_accept_prob": 0.99}
    ),
    "unknown signs": Case(unknown_signs, "poor-mixing", ("loading",), {}, rewritten(positive=True)),
    "short paths": Case(
        counts,
        "poor-mixing",
        ("rate",),
        {"trajectory_length": 0.3, "step_size": 0.1, "adapt_step_size": False},
        run_longer,
        kernel=HMC,
    ),
    "stopped gradient": Case(
        stopped_gradient, "bias", ("mean",), cure=rewritten(stop=False), from_trace=True
    ),
    "threshold": Case(threshold, "bias", ("level",), cure=rewritten(smooth=True), from_trace=True),
}


def linear():
    x = noise(20, 100, 5)
    beta = sample("beta", dist.Normal(0, 2).expand([5]))
    alpha = sample("alpha", dist.Normal(0, 5))
    sigma = sample("sigma", dist.HalfNormal(2))
    sample("y", dist.Normal(alpha + x @ beta, sigma), obs=x[:, 0] + noise(21, 100))


def logistic():
    x = noise(22, 200, 8) + 0.5 * noise(23, 200, 1)
    beta = sample("beta", dist.Normal(0, 1).expand([8]))
    sample("y", dist.Bernoulli(logits=x @ beta), obs=(x[:, 0] + 2 * noise(24, 200) > 0).astype(int))


def simplex():
    shares = sample("shares", dist.Dirichlet(np.ones(6)))
    sample("y", dist.Multinomial(40, shares), obs=np.array([15, 10, 8, 4, 2, 1]))


def covariance():
    factor = sample("factor", dist.LKJCholesky(3, 2))
    scales = sample("scales", dist.LogNormal(0, 1).expand([3]))
    numpyro.deterministic("correlation", factor @ factor.T)
    likelihood = dist.MultivariateNormal(np.zeros(3), scale_tril=scales[:, None] * factor)
    sample("y", likelihood, obs=noise(25, 30, 3) + 0.6 * noise(26, 30, 1))


def informed_groups():
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfNormal(3))
    theta = sample("theta", dist.Normal(mu, tau).expand([15]))
    sample("y", dist.Normal(theta, 1), obs=2 * noise(27, 15) + noise(28, 10, 15))


def robust():
    df = sample("df", dist.Gamma(2, 0.1))
    centre = sample("centre", dist.Normal(0, 5))
    spread = sample("spread", dist.HalfNormal(5))
    y = np.random.default_rng(29).standard_t(4, 80)
    sample("y", dist.StudentT(df, centre, spread), obs=y)


def skewed():
    sample("waits", dist.Exponential(1).expand([10]))
    sample("odds", dist.Beta(1, 3).expand([10]))
    sample("kinked", dist.Laplace(0, 1).expand([5]))
    sample("heavy", dist.StudentT(5).expand([5]))


def ordered_mixture():
    ordered = dist.transforms.OrderedTransform()
    means = sample("means", dist.TransformedDistribution(dist.Normal(0, 2).expand([2]), ordered))
    weight = sample("weight", dist.Beta(5, 5))
    mixing = dist.Categorical(jnp.stack([weight, 1 - weight]))
    y = noise(30, 100) + np.repeat([-2, 2], 50)
    sample("y", dist.MixtureSameFamily(mixing, dist.Normal(means, 1)), obs=y)


def healthy(model, **options):
    return Case(model, options=options, warmup=1000, draws=1000)


HEALTHY = {
    "linear": healthy(linear),
    "logistic": healthy(logistic),
    "counts": healthy(counts),
    "simplex": healthy(simplex),
    "covariance": healthy(covariance),
    "informed groups": healthy(informed_groups),
    "non-centred schools": healthy(handlers.reparam(schools, {"theta": LocScaleReparam(0)})),
    "robust": healthy(robust),
    "skewed": healthy(skewed),
    "ordered mixture": healthy(ordered_mixture),
    "trend, dense": healthy(trend, dense_mass=[("intercept", "slope")]),
    "1000 dimensions": healthy(partial(wide_normal, 1000)),
}


def point_mass():
    effects = sample("effects", dist.Normal(0, 1).expand([3]))
    numpyro.factor("sparse", 20.0 * jnp.sum(effects == 0))
    sample("y", dist.Normal(effects, 1), obs=1 + noise(40, 4, 3))


def northing():
    x = noise(41, 40)
    tilt = sample("tilt", dist.Normal(0, 1))
    metres = sample("metres", dist.StudentT(5, 5.4e6, 3))
    sample("fixes", dist.Normal(metres + tilt * x, 2), obs=5.4e6 + 2 * noise(42, 40))


def saturation():
    dose = np.linspace(0.05, 1, 25)
    top = sample("top", dist.LogNormal(2, 1))
    half = sample("half", dist.LogNormal(1, 1))
    y = 8 * dose / (3 + dose) + 0.02 * noise(43, 25)
    sample("y", dist.Normal(top * dose / (half + dose), 0.02), obs=y)


def clinics():
    visits = np.array([20, 35, 12, 50, 28, 16, 40, 22, 31, 18, 25, 45])
    cases = np.random.default_rng(44).binomial(visits, 0.2)
    base = sample("base", dist.Normal(0, 2))
    spread = sample("spread", dist.HalfNormal(1))
    with numpyro.plate("clinic", 12):
        effect = sample("effect", dist.Normal(0, spread))
        sample("cases", dist.Binomial(visits, logits=base + effect), obs=cases)


def decay():
    seconds = np.linspace(-4000, 4000, 30)
    found = np.random.default_rng(45).poisson(20 * np.exp(-1e-4 * seconds))
    rate = sample("rate", dist.Normal(0, 2e-4))
    level = sample("level", dist.Normal(3, 3))
    background = sample("background", dist.LogNormal(-2, 1))
    sample("y", dist.Poisson(jnp.exp(level - rate * seconds) + background), obs=found)


def separated():
    x = np.array([-3, -2.2, -1.4, -1, 1.1, 1.5, 2, 2.8])
    slope = sample("slope", dist.Normal(0, 30))
    sample("noise", dist.HalfNormal(1))
    sample("y", dist.Bernoulli(logits=slope * x), obs=(x > 0).astype(int))


def smooth_curve():
    steps = sample("steps", dist.Normal(0, 1).expand([30]))
    sample("y", dist.Normal(0.3 * jnp.cumsum(steps), 2), obs=np.sin(np.arange(30) / 5))


def phase(one_turn=False):
    angle = sample("angle", dist.Uniform(-0.5, 0.5) if one_turn else dist.Normal(0, 10))
    sample("gain", dist.LogNormal(0, 0.3))
    sample("y", dist.Normal(jnp.cos(2 * np.pi * angle), 0.05), obs=1 + 0.05 * noise(46, 4))


def wrong_rule(factor=0.6):
    @jax.custom_jvp
    def squash(x):
        return jnp.tanh(x)

    squash.defjvps(lambda tangent, value, x: factor * (1 - value**2) * tangent)
    offset = sample("offset", dist.Normal(0, 0.1))
    weights = sample("weights", dist.Normal(0, 1).expand([3]))
    sample("y", dist.Normal(offset + squash(weights), 0.5), obs=np.array([0.2, -0.3, 0.1]))


# Written after the thresholds were fixed.
HELD_OUT = {
    "point mass": Case(
        point_mass, "stuck-chain", starts={"effects": np.outer([1.0, 0, 1, 0], [1, 1, 1])}
    ),
    "northing": Case(northing, "precision", ("metres",), MEDIAN, in_float64, from_trace=True),
    "saturation": Case(saturation, "correlation", ("top", "half")),
    "clinics": Case(clinics, "funnel", ("effect",)),
    "decay": Case(decay, "scale", ("rate",), MEDIAN),
    "separated": Case(separated, "divergences", ("slope",)),
    "smooth curve": Case(smooth_curve, "max-depth", (), {"max_tree_depth": 3}),
    "phase": Case(phase, "poor-mixing", ("angle",), cure=rewritten(one_turn=True)),
    "wrong rule": Case(wrong_rule, "bias", ("weights",), cure=rewritten(factor=1), from_trace=True),
}
