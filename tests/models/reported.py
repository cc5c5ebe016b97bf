"""Models that no threshold was tuned on: faults that others have described, and sound models.

The data are synthetic, and the causes are model-labelled, from these sources: the Stan User's Guide
(SUG), McElreath's Statistical Rethinking (SR), Betancourt's case studies, and the docs of NumPyro
and JAX.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.control_flow import scan

from tests.models import noise
from tests.models.diagnose import Case

FAULTY, SOUND = {}, {}
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def fault(kind, *sites):
    def register(model):
        FAULTY[model.__name__] = Case(model, kind, sites, chains=2)
        return model

    return register


def sound(model):
    SOUND[model.__name__] = Case(model, chains=2, warmup=1000, draws=1000)
    return model


def normals(name, *shape, scale=1.0):
    return sample(name, dist.Normal(0, scale).expand(shape))


def coin(logits, seed):
    return (np.random.default_rng(seed).logistic(size=np.shape(logits)) < logits).astype(int)


@fault("correlation", "left", "right")
def two_legs():
    """SR, chapter 6: height on both leg lengths."""
    height = 2 * noise(100, 100)
    left, right = (0.45 * height + 0.02 * noise(seed, 100) for seed in (101, 102))
    mean = normals("left", scale=10) * left + normals("right", scale=10) * right
    sample(
        "y",
        dist.Normal(mean, sample("sigma", dist.Exponential())),
        obs=height + 0.6 * noise(103, 100),
    )


@fault("improper", "first", "second")
def two_flat_intercepts():
    """SUG, Problematic Posteriors: redundant intercepts."""
    mean = sample("first", FLAT) + sample("second", FLAT)
    sample("y", dist.Normal(mean, sample("sigma", dist.Exponential())), obs=noise(104, 100))


@fault("correlation", "ability", "difficulty")
def rasch_with_wide_priors():
    """SUG, Problematic Posteriors: abilities and difficulties shift together."""
    ability, difficulty = normals("ability", 20, 1, scale=30), normals("difficulty", 15, scale=30)
    truth = 0.5 * (noise(105, 20, 1) - noise(106, 15))
    sample(
        "y",
        dist.Binomial(10, logits=ability - difficulty),
        obs=sum(coin(truth, s) for s in range(10)),
    )


@fault("unidentified", "sharpness", "ability")
def two_parameter_irt():
    """SUG, Problematic Posteriors: discrimination and ability scale against each other."""
    sharpness = sample("sharpness", dist.LogNormal(0, 2).expand([8]))
    ability = normals("ability", 12, 1, scale=5)
    sample(
        "y",
        dist.Binomial(60, logits=sharpness * ability),
        obs=sum(coin(noise(107, 12, 1) * np.ones(8), s) for s in range(60)),
    )


@fault("correlation", "scores")
def softmax_without_a_reference():
    """SUG, Problematic Posteriors: softmax ignores a shared shift."""
    sample(
        "y",
        dist.Multinomial(900, logits=normals("scores", 4, scale=10)),
        obs=np.array([400, 250, 150, 100]),
    )


@fault("label-switching", "means")
def label_switching():
    """Betancourt, Identifying Bayesian Mixture Models."""
    share = sample("share", dist.Beta(5, 5))
    parts = (
        dist.Categorical(jnp.stack([share, 1 - share])),
        dist.Normal(normals("means", 2, scale=3), 1),
    )
    sample("y", dist.MixtureSameFamily(*parts), obs=noise(108, 300) + np.repeat([-3, 3, 3], 100))


FAULTY["label_switching"] = dataclasses.replace(FAULTY["label_switching"], chains=6)


@fault("improper", "treated", "base")
def no_events_in_one_arm():
    """SUG, Problematic Posteriors: separation, here by one indicator."""
    logits = sample("base", FLAT) + sample("treated", FLAT) * np.array([0, 1])
    sample("y", dist.Binomial(40, logits=logits), obs=np.array([9, 0]))


@fault("divergences", "sigma", "mean")
def wild_chain():
    """SR, chapter 9: two observations under nearly flat priors."""
    sigma = sample("sigma", dist.Exponential(1e-4))
    sample("y", dist.Normal(normals("mean", scale=1000), sigma), obs=np.array([-1.0, 1.0]))


@fault("funnel", "block")
def chimpanzee_blocks():
    """SR, chapter 13: a centred effect for blocks that do not differ."""
    actor = normals("actor", 7, 1, 1, scale=sample("actor_sd", dist.Exponential()))
    block = normals("block", 6, 1, scale=sample("block_sd", dist.Exponential()))
    sample(
        "y",
        dist.Bernoulli(logits=actor + block),
        obs=coin(1.5 * noise(109, 7, 1, 1) + np.zeros((6, 12)), 110),
    )


@fault("funnel", "beta")
def centred_horseshoe():
    """NumPyro, Bad Posterior Geometry."""
    x = noise(111, 50, 20)
    scales = sample("tau", dist.HalfCauchy()) * sample("lam", dist.HalfCauchy().expand([20]))
    sample(
        "y",
        dist.Normal(x @ sample("beta", dist.Normal(0, scales)), 0.5),
        obs=x[:, 0] + 0.5 * noise(112, 50),
    )


@fault("correlation", "x")
def tight_pair():
    """NumPyro, Bad Posterior Geometry: a correlation of 0.9999."""
    sample("x", dist.MultivariateNormal(np.zeros(2), np.array([[10, 9.999], [9.999, 10]])))


@fault("funnel", "volatility")
def centred_volatility():
    """SUG, Stochastic Volatility Models."""
    volatility = sample(
        "volatility", dist.GaussianRandomWalk(sample("sd", dist.HalfNormal(0.3)), 120)
    )
    sample("y", dist.Normal(0, jnp.exp(volatility / 2)), obs=noise(113, 120))


@fault("funnel", "cafe")
def centred_varying_slopes():
    """SR, chapter 14: multivariate effects with little data each."""
    sds, factor = (
        sample("sds", dist.Exponential().expand([2])),
        sample("factor", dist.LKJCholesky(2, 2)),
    )
    cafe = sample("cafe", dist.MultivariateNormal(scale_tril=sds[:, None] * factor).expand([12]))
    sample(
        "y",
        dist.Normal(cafe[:, :1] + cafe[:, 1:] * np.array([0, 1, 0, 1]), 1),
        obs=noise(114, 12, 4),
    )


@fault("funnel", "raw")
def non_centred_with_much_data():
    """Betancourt, Hierarchical Modeling."""
    group = np.arange(9000) % 9
    effect = normals("mu", scale=5) + sample("tau", dist.HalfCauchy(5)) * normals("raw", 9)
    sample("y", dist.Normal(effect[group], 1), obs=3 * noise(115, 9)[group] + noise(116, 9000))


@fault("no-gradient", "year")
def coal_mining():
    """SUG, Change Point Models, with the year left continuous."""
    years = np.arange(110)
    early, late = (sample(name, dist.Exponential(0.5)) for name in ("early", "late"))
    rate = jnp.where(years >= sample("year", dist.Uniform(0, 110)), late, early)
    sample(
        "y", dist.Poisson(rate), obs=np.random.default_rng(117).poisson(np.where(years < 40, 3, 1))
    )


@fault("broadcast", "y")
def network_output_as_a_column():
    """NumPyro, on tensor shapes: a last layer's column against a vector."""
    x = noise(118, 60, 3)
    sample("y", dist.Normal(x @ normals("weights", 3, 1), 0.5), obs=x[:, 0] + 0.5 * noise(119, 60))


@fault("nonfinite-gradient", "onset")
def power_law_after_an_onset():
    """JAX, FAQ: gradients contain NaN where using where."""
    t, onset = np.linspace(0, 5, 30), normals("onset")
    sample(
        "y",
        dist.Normal(jnp.where(t > onset, (t - onset) ** 1.5, 0), 0.5),
        obs=np.maximum(t - 0.2, 0) ** 1.5,
    )


@fault("wrong-gradient", "county")
def counties_from_one():
    """JAX, The Sharp Bits: an index past the end is clamped."""
    index = 1 + np.arange(60) % 6
    sample(
        "y",
        dist.Normal(jnp.asarray(normals("county", 6))[index], 1),
        obs=index / 2 + noise(120, 60),
    )


@fault("scale", "per_person")
def population_as_a_predictor():
    """SUG, Standardizing Predictors."""
    people = 2e4 * noise(121, 80)
    mean = normals("base", scale=10) + normals("per_person") * people
    sample("y", dist.Normal(mean, 2), obs=people / 1e4 + 2 * noise(122, 80))


@fault("unidentified", "loadings", "scores")
def probabilistic_pca():
    """Bishop (2006), section 12.2: loadings and scores rotate together."""
    truth = noise(123, 25, 2) @ noise(124, 2, 6)
    mean = normals("scores", 25, 2) @ normals("loadings", 2, 6)
    sample("y", dist.Normal(mean, 0.3), obs=truth + 0.3 * noise(125, 25, 6))


T = np.linspace(0, 1, 60)
WAVE = np.sin(6 * T) + 0.3 * noise(130, 60)


@sound
def spline():
    basis = np.maximum(1 - 7 * np.abs(T[:, None] - np.linspace(0, 1, 8)), 0)
    sample(
        "y", dist.Normal(basis @ normals("knots", 8), sample("sigma", dist.HalfNormal())), obs=WAVE
    )


@sound
def marginal_gp():
    height, reach = (
        sample("height", dist.LogNormal(0, 0.5)),
        sample("reach", dist.InverseGamma(6, 1.5)),
    )
    kernel = height**2 * jnp.exp(-0.5 * ((T[::2, None] - T[::2]) / reach) ** 2)
    errors = sample("sigma", dist.LogNormal(-1, 0.5)) ** 2 * np.eye(30)
    sample("y", dist.MultivariateNormal(0, kernel + errors), obs=WAVE[::2])


@sound
def seasonal_terms():
    waves = np.concatenate(
        [f(2 * np.pi * T[:, None] * np.arange(1, 4)) for f in (np.sin, np.cos)], 1
    )
    mean = normals("level") + waves @ normals("waves", 6)
    sample("y", dist.Normal(mean, sample("sigma", dist.Exponential())), obs=WAVE)


@sound
def ordered_counts_mixture():
    low = sample("low", dist.LogNormal(0.5, 0.5))
    rates = jnp.stack([low, low + sample("gap", dist.LogNormal(2, 0.5))])
    parts = dist.Categorical(sample("shares", dist.Dirichlet(np.full(2, 3.0)))), dist.Poisson(rates)
    sample(
        "y",
        dist.MixtureSameFamily(*parts),
        obs=np.random.default_rng(131).poisson(np.repeat([2, 11], 80)),
    )


@sound
def zero_inflated():
    x = noise(132, 200)
    rate = jnp.exp(normals("base") + normals("slope") * x)
    counts = np.random.default_rng(133).poisson(np.exp(1 + 0.4 * x)) * coin(np.ones(200), 134)
    sample("y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(2, 2)), rate), obs=counts)


@sound
def ordinal():
    x = noise(135, 200, 2)
    cuts = sample(
        "cuts",
        dist.TransformedDistribution(
            dist.Normal(0, 1.5).expand([3]), dist.transforms.OrderedTransform()
        ),
    )
    grades = np.digitize(x[:, 0] + np.random.default_rng(136).logistic(size=200), [-1, 0.3, 1.5])
    sample("y", dist.OrderedLogistic(x @ normals("beta", 2), cuts), obs=grades)


@sound
def censored_weibull():
    x = noise(137, 150)
    times = np.random.default_rng(138).weibull(1.5, 150) * np.exp(0.5 * x)
    shape, scale = (
        sample("shape", dist.LogNormal(0, 0.5)),
        jnp.exp(normals("base") + normals("beta") * x),
    )
    seen = dist.Weibull(scale, shape).log_prob(np.minimum(times, 1.5))
    numpyro.factor("y", jnp.where(times < 1.5, seen, -((1.5 / scale) ** shape)))


@sound
def piecewise_hazards():
    exposure = np.random.default_rng(139).uniform(20, 60, (2, 6))
    rate = sample("hazard", dist.Gamma(2, 4).expand([6])) * jnp.exp(
        normals("effect") * np.array([[-0.5], [0.5]])
    )
    sample(
        "y", dist.Poisson(exposure * rate), obs=np.random.default_rng(140).poisson(0.3 * exposure)
    )


@sound
def kalman_filter():
    step, error = (sample(name, dist.LogNormal(-1, 0.7)) for name in ("step", "error"))

    def update(belief, y):
        mean, variance = belief[0], belief[1] + step**2
        sample("y", dist.Normal(mean, jnp.sqrt(variance + error**2)), obs=y)
        gain = variance / (variance + error**2)
        return (mean + gain * (y - mean), (1 - gain) * variance), None

    scan(update, (0.0, 1.0), jnp.asarray(0.4 * np.cumsum(noise(141, 100)) + 0.5 * noise(142, 100)))


@sound
def well_observed_walk():
    path = sample("path", dist.GaussianRandomWalk(sample("step", dist.LogNormal()), 50))
    sample("y", dist.Normal(path, 0.3), obs=np.cumsum(noise(143, 50)) + 0.3 * noise(144, 50))


@sound
def hidden_markov():
    stay, gap = sample("stay", dist.Beta(8, 2)), sample("gap", dist.LogNormal(0.5, 0.3))
    y = np.repeat([-1.5, 1.5] * 4, 12) + noise(145, 96)
    moves = jnp.log(jnp.array([[stay, 1 - stay], [1 - stay, stay]]))
    fits = dist.Normal(gap * np.array([-1, 1])).log_prob(y[:, None])
    last, _ = jax.lax.scan(
        lambda a, fit: (jax.nn.logsumexp(a + moves, 1) + fit, None), jnp.zeros(2), fits
    )
    numpyro.factor("y", jax.nn.logsumexp(last))


@sound
def non_centred_overdispersion():
    group = np.arange(120) % 30
    effect = normals("base") + sample("spread", dist.HalfNormal(0.5)) * normals("raw", 30)
    counts = np.random.default_rng(146).poisson(np.exp(0.7 + 0.4 * noise(147, 30))[group])
    sample(
        "y",
        dist.NegativeBinomial2(jnp.exp(effect[group]), sample("shape", dist.Gamma(3, 0.3))),
        obs=counts,
    )


@sound
def beta_regression():
    x = noise(148, 120)
    mean, count = (
        jax.nn.sigmoid(normals("base") + normals("slope") * x),
        sample("count", dist.Gamma(4, 0.2)),
    )
    sample(
        "y",
        dist.BetaProportion(mean, count),
        obs=1 / (1 + np.exp(-0.6 * x - 0.4 * noise(149, 120))),
    )


@sound
def dose_response():
    dose = np.geomspace(0.05, 50, 40)
    top, half = sample("top", dist.LogNormal(1, 0.5)), sample("half", dist.LogNormal(0, 1))
    y = 3 * dose / (1.5 + dose) + 0.25 * noise(150, 40)
    sample("y", dist.Normal(top * dose / (half + dose), sample("sigma", dist.HalfNormal())), obs=y)


@sound
def measurement_error():
    truth = normals("truth", 40)
    sample("x", dist.Normal(truth, 0.4), obs=noise(151, 40) + 0.4 * noise(152, 40))
    sample(
        "y",
        dist.Normal(normals("slope") * truth, sample("sigma", dist.LogNormal(0, 0.3))),
        obs=0.7 * noise(151, 40) + noise(153, 40),
    )
