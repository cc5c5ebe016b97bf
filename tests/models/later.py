"""More faulty and sound models, for `benchmarks.faulty`.

The data are synthetic and the causes model-labelled. Each faulty one is modelled on the public
report that it names, and takes ``cured=True``. "PyMC n" and "Stan n" are forum topics.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import expit
from numpyro import handlers, sample
from scipy import special

from tests.models import noise
from tests.models.diagnose import Case, covers, rewritten, straddles
from tests.models.meant import normals

FAULTY, SOUND = {}, {}
X = noise(100, 60)


def fault(kind, *sites, truth, **options):
    def register(model):
        cure = rewritten(cured=True)
        FAULTY[model.__name__] = Case(model, kind, sites, cure=cure, truth=truth, **options)
        return model

    return register


def sound(model):
    SOUND[model.__name__] = Case(model, draws=1000)
    return model


def positive(name, scale=1.0):
    return sample(name, dist.HalfNormal(scale))


def rng(seed):
    return np.random.default_rng(seed)


@fault("poor-mixing", "stiffness", "sigma", truth=covers("stiffness", 9))
def orbit(cured=False):
    """Margossian and Gelman's case study of planetary motion: too fast an orbit is a local mode."""
    t = np.linspace(0.1, 6, 60)
    prior = dist.Uniform(8, 10) if cured else dist.LogNormal(2, 1)
    angle = jnp.sqrt(sample("stiffness", prior)) * t
    sample("y", dist.Normal(jnp.cos(angle), 0.1), obs=np.cos(3 * t) + noise(101, 60) / 10)


@fault("poor-mixing", "distance", truth=lambda draws: draws["distance"].std() > 1)
def time_of_flight(cured=False):
    """Stan forum, "Stan sampling near one mode only?": a distance is known up to a wavelength."""
    shifts = np.array([0, 2, 4]) * np.pi / 3
    wave = jnp.cos(4.19 * sample("distance", dist.Uniform(0, 6)) + shifts)
    sample("y", dist.Normal(positive("size", 300) * wave, 14), obs=200 * np.cos(4.19 + shifts))


@fault("poor-mixing", "centre", "height", "sigma", truth=covers("centre", 6.5))
def spectral_line(cured=False):
    """As PyMC 1190: a chain settles on the lesser peak that lies nearer its start."""
    x = np.linspace(0, 10, 200)
    y = 3 * np.exp(-2 * (x - 6.5) ** 2) + 1.5 * np.exp(-2 * (x - 3) ** 2) + noise(102, 200) / 5
    centre = sample("centre", dist.Uniform(5 if cured else 0, 10))
    line = positive("height", 5) * jnp.exp(-2 * (x - centre) ** 2)
    sample("y", dist.Normal(line, positive("sigma")), obs=y)


@fault("circular", "phase", truth=lambda draws: 0.1 < np.mean(draws["phase"] > 0.5) < 0.9)
def phase_in_cycles(cured=False):
    """jaxns#210: an orbit's phase, as a share of its period, lies at both ends of (0, 1)."""
    t, error = np.linspace(0, 3, 40), noise(103, 20)
    wave = jnp.cos(2 * np.pi * (t - sample("phase", dist.Uniform(0, 1))))
    y = 4 * np.cos(2 * np.pi * t) + np.r_[error, error[::-1]]
    sample("y", dist.Normal(positive("size", 10) * wave, 1), obs=y)


@fault("circular", "omega", truth=straddles("omega"), chains=1, draws=1000)
def periastron(cured=False):
    """radvel#47: the argument of periastron wraps round at 2 pi."""
    anomaly, error = np.linspace(-3, 3, 30), noise(104, 15)
    omega = sample("omega", dist.Uniform(0, 2 * np.pi))
    speed = positive("size", 10) * (jnp.cos(anomaly + omega) + 0.3 * jnp.cos(omega))
    y = 5 * (np.cos(anomaly) + 0.3) + np.r_[error, error[::-1]]
    sample("y", dist.Normal(speed, positive("jitter", 2)), obs=y)


@fault("circular", "angle", truth=lambda draws: 0.1 < np.mean(draws["angle"] > 90) < 0.9)
def polarisation_in_degrees(cured=False):
    """RM-Tools#91: a polarisation angle repeats after 180 degrees."""
    angle = 2 * jnp.deg2rad(sample("angle", dist.Uniform(0, 180)))
    share = sample("share", dist.Beta(1, 1))
    sample("q", dist.Normal(share * jnp.cos(angle), 0.2), obs=0.5 + noise(105, 10) / 5)
    sample("u", dist.Normal(share * jnp.sin(angle), 0.2), obs=np.linspace(-0.3, 0.3, 10))


@fault("no-data", "y", "level", truth=covers("level", 4))
def everything_masked(cured=False):
    """As numpyro#568: the mask is the wrong way round, so it hides every observation."""
    y = 4 + noise(106, 40)
    fn = dist.Normal(normals("level", scale=5), 1)
    with numpyro.plate("rows", 40), handlers.mask(mask=np.isnan(y) ^ cured):
        sample("y", fn, obs=y)


@fault("no-data", "waits", truth=covers("rate", 5))
def data_never_passed(cured=False):
    """As pymc#6179, for a positive outcome."""
    y = rng(107).exponential(0.2, 25) if cured else None
    sample("waits", dist.Exponential(sample("rate", dist.Gamma(2, 1))).expand([25]), obs=y)


@fault("prior-conflict", "level", truth=covers("slope", 6))
def heights_in_centimetres(cured=False):
    """As PyMC 12257: priors meant for standardised data, on data that are not."""
    mean = normals("level", scale=200 if cured else 5) + normals("slope", scale=10) * X
    y = 170 + 6 * X + 5 * noise(108, 60)
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(10))), obs=y)


@fault("prior-conflict", "sigma", truth=covers("sigma", 80))
def noise_far_above_its_prior(cured=False):
    """As PyMC 17632: the predictors were standardised, and the outcome was not."""
    mean = normals("level", scale=100) + normals("slope", scale=100) * X
    y = 50 * X + 80 * noise(109, 60)
    sample("y", dist.Normal(mean, positive("sigma", 100 if cured else 1)), obs=y)


@fault("prior-conflict", "slope", truth=covers("slope", 40))
def slope_in_other_units(cured=False):
    """As PyMC 12257, where it is the slope that the prior rules out."""
    logits = normals("level", scale=2) + normals("slope", scale=50 if cured else 1) * X / 40
    sample("y", dist.Binomial(200, logits=logits), obs=rng(110).binomial(200, special.expit(X)))


SHALLOW = {"options": {"max_tree_depth": 7}}


@fault("precision", "y", "rate", truth=covers("rate", 0.5), **SHALLOW)
def twenty_million_trials(cured=False):
    """numpyro#1203: float32 cannot hold a binomial's terms."""
    trials = 2000 if cured else 20_000_000
    y = rng(111).binomial(trials, 0.5, 4)
    sample("y", dist.Binomial(trials, sample("rate", dist.Beta(1, 1))), obs=y)


@fault("precision", "y", "level", truth=covers("level", 0), **SHALLOW)
def huge_overdispersed_counts(cured=False):
    """numpyro#563: gammaln loses its precision for large counts."""
    size = 1e3 if cured else 1e8
    y = rng(112).poisson(size * rng(113).gamma(500, 1 / 500, 20))
    sample("y", dist.GammaPoisson(500.0, 500 / (size * jnp.exp(normals("level")))), obs=y)


@fault("precision", "kappa", truth=covers("rate", 0.3), **SHALLOW)
def binomial_as_beta_binomial(cured=False):
    """As pyro#1706: with no overdispersion, the concentration runs off."""
    rate, y = sample("rate", dist.Beta(1, 1)), rng(114).binomial(50, 0.3, 60)
    kappa = 500.0 if cured else sample("kappa", dist.LogNormal(0, 12))
    sample("y", dist.BetaBinomial(rate * kappa, (1 - rate) * kappa, 50), obs=y)


@fault("nonfinite-gradient", "power", "half", truth=covers("power", 0.7))
def hill_curve_at_zero_spend(cured=False):
    """As numpyro#729: a power of zero has no slope."""
    x = np.r_[1e-3 * cured, np.abs(X[1:])]
    ratio = (x / sample("half", dist.LogNormal())) ** sample("power", dist.Beta(2, 2))
    y = x**0.7 / (1 + x**0.7) + noise(115, 60) / 20
    sample("y", dist.Normal(ratio / (1 + ratio), 0.05), obs=y)


@fault("nonfinite-gradient", "places", truth=covers("sigma", 0.1))
def distance_to_itself(cured=False):
    """As numpyro#236: the norm of a zero difference has a NaN gradient."""
    true = np.array([[0.0, 0], [2, 0], [0, 3], [2, 2]])
    places = sample("places", dist.Normal(true, 0.2))
    gaps = jnp.linalg.norm(places[:, None] - places + 1e-3 * cured, axis=-1)
    y = np.linalg.norm(true[:, None] - true, axis=-1) + noise(116, 4, 4) / 10
    sample("y", dist.Normal(gaps, positive("sigma", 0.2)), obs=y)


@fault("correlation", "ability", "difficulty", truth=covers("sigma", 0.5))
def abilities_and_difficulties(cured=False):
    """Stan 32852: a constant can be added to every ability and every difficulty."""
    y = noise(117, 12)[:, None] - noise(118, 6) + noise(119, 12, 6) / 2
    mean = normals("ability", 12, scale=30)[:, None] - normals("difficulty", 6, scale=30)
    sample("y", dist.Normal(mean, positive("sigma")), obs=y)


@fault("unidentified", "tau", "sigma", truth=covers("level", 0))
def an_effect_for_each_row(cured=False):
    """As Modrak's "Identifying non-identifiability": two normal errors on one observation."""
    effects = 0.0 if cured else positive("tau", 2) * normals("z", 60)
    fn = dist.Normal(normals("level") + effects, positive("sigma", 2))
    sample("y", fn, obs=1.5 * noise(120, 60))


@fault("funnel", "effects", truth=covers("sigma", 1))
def treatment_effects_by_site(cured=False):
    """Stan 16758: the sites' effects hardly differ, and are centred."""
    site, treated = np.repeat(np.arange(9), 10), np.tile([0, 1], 45)
    effects = sample("effects", dist.Normal(normals("overall"), positive("tau")).expand([9]))
    y = 0.5 * treated + noise(121, 90)
    sample("y", dist.Normal(effects[site] * treated, positive("sigma", 2)), obs=y)


@fault("funnel", "b", truth=covers("sigma", 1))
def correlated_effects_with_weak_data(cured=False):
    """As Stan 8613, with an intercept and a slope for each group."""
    group, tau = np.repeat(np.arange(15), 4), sample("tau", dist.HalfNormal(1).expand([2]))
    factor = tau[:, None] * sample("L", dist.LKJCholesky(2, 2.0))
    if cured:
        b = normals("z", 15, 2) @ factor.T
    else:
        b = sample("b", dist.MultivariateNormal(np.zeros(2), scale_tril=factor).expand([15]))
    sample("y", dist.Normal(b[group, 0] + b[group, 1] * X, positive("sigma")), obs=noise(122, 60))


@sound
def informative_prior_that_agrees():
    sample("y", dist.Normal(sample("mean", dist.Normal(170, 0.5)), 7), obs=170 + 7 * noise(130, 5))


@sound
def rare_event():
    sample("y", dist.Binomial(5000, sample("rate", dist.Beta(1, 200))), obs=1)


@sound
def no_event_at_all():
    sample("y", dist.Poisson(sample("rate", dist.Gamma(1, 1)) * 30), obs=0)


@sound
def ridge_regression():
    x = noise(131, 40, 15)
    y = x @ noise(132, 15) * 0.3 + noise(133, 40)
    sample("y", dist.Normal(x @ normals("slopes", 15, scale=0.3), positive("sigma", 2)), obs=y)


@sound
def phase_in_the_middle():
    t = np.linspace(0, 9, 50)
    wave = jnp.sin(t + sample("phase", dist.Uniform(0, 2 * np.pi)))
    sample("y", dist.Normal(wave, 0.5), obs=np.sin(t + 3) + noise(134, 50) / 2)


@sound
def inclination_near_its_end():
    tilt = sample("tilt", dist.Uniform(0, np.pi / 2))
    sample("y", dist.Normal(jnp.sin(tilt), 0.2), obs=noise(135, 10) / 5)


@sound
def a_share_near_one():
    sample("y", dist.Binomial(40, sample("share", dist.Uniform())), obs=40)


@sound
def counts_in_the_hundreds():
    rate = jnp.exp(normals("level", scale=10) + normals("slope") * X)
    sample("y", dist.Poisson(rate), obs=rng(136).poisson(np.exp(5 + 0.3 * X)))


@sound
def truly_overdispersed():
    fn = dist.NegativeBinomial2(
        jnp.exp(normals("level", scale=3)), sample("phi", dist.Gamma(2, 0.2))
    )
    sample("y", fn, obs=rng(137).negative_binomial(3, 0.2, 100))


@sound
def one_sided_truncation():
    fn = dist.TruncatedNormal(normals("centre", scale=2), positive("sigma", 2), low=0.0)
    sample("y", fn, obs=np.abs(3 + noise(138, 80)))


@sound
def censored_with_a_survival_function():
    full, rate = rng(139).exponential(2, 80), sample("rate", dist.Gamma(2, 2))
    sample("seen", dist.Exponential(rate), obs=full[full < 3])
    numpyro.factor("censored", -3 * rate * np.sum(full >= 3))


@sound
def likelihood_as_a_factor():
    numpyro.factor("fit", dist.Laplace(normals("middle", scale=5), 1).log_prob(2 + X).sum())


@sound
def some_rows_masked():
    fn = dist.Normal(normals("level", scale=5), positive("sigma", 2))
    with numpyro.plate("rows", 60), handlers.mask(mask=X > -1):
        sample("y", fn, obs=1 + noise(140, 60))


@sound
def imputed_predictor():
    x = jnp.asarray(X).at[:5].set(normals("missing", 5))
    sample("y", dist.Normal(normals("slope") * x, positive("sigma", 2)), obs=X + noise(141, 60))


@sound
def a_forecast_beside_the_data():
    fn = dist.Normal(normals("level", scale=5), positive("sigma", 2))
    sample("y", fn, obs=1 + noise(142, 60))
    sample("next", fn.expand([3]))


@sound
def replicated_groups():
    group = np.repeat(np.arange(30), 4)
    mean = normals("level") + (positive("tau") * normals("z", 30))[group]
    y = 0.7 * noise(143, 30)[group] + noise(144, 120)
    sample("y", dist.Normal(mean, positive("sigma", 2)), obs=y)


@sound
def robust_regression_from_far_off():
    mean = normals("level", scale=100) + normals("slope", scale=10) * X
    sample(
        "y",
        dist.StudentT(4, mean, positive("sigma", 5)),
        obs=60 + 3 * X + rng(145).standard_t(4, 60),
    )


@sound
def softmax_with_a_reference():
    logits = jnp.column_stack(
        [np.zeros(60), normals("level", 2) + X[:, None] * normals("slope", 2)]
    )
    y = np.argmax(X[:, None] * [0, 1, -1] + rng(146).gumbel(size=(60, 3)), axis=1)
    sample("y", dist.Categorical(logits=logits), obs=y)


@sound
def growth_curve():
    t = np.linspace(-4, 4, 50)
    curve = sample("top", dist.LogNormal(1, 0.5)) * expit(
        positive("rate", 2) * (t - normals("half"))
    )
    sample(
        "y", dist.Normal(curve, positive("sigma")), obs=3 * special.expit(t) + noise(147, 50) / 5
    )


@sound
def lockdown_of_unknown_strength():
    before = jax.nn.sigmoid(4 * (normals("day") - X))
    rate = jnp.exp(normals("level", scale=3) + normals("drop") * before)
    sample("y", dist.Poisson(rate), obs=rng(148).poisson(np.exp(2 + special.expit(-4 * X))))
