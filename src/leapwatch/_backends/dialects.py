"""Each library's words for advice: a `Dialect` for the sampler, a `Language` for the model.

They vary apart: nutpie samples PyMC's models and Stan's, and NumPyro samples PyMC's.
"""

from typing import NamedTuple

from leapwatch._report.phrases import code


class Dialect(NamedTuple):
    """The names of a sampler's settings.

    Attributes:
        call: How a finding's ``fix`` is applied.
        has_blocks: Whether it can adapt a dense mass matrix for some sites by name.
        gradients: How to get a run that holds them.
        is_foreign: Whether leapwatch only reads its output, and cannot drive it.
        dense: In a foreign sampler, the setting and value that adapt to correlations.
    """

    library: str
    call: str
    max_depth: str
    acceptance: str
    start: str
    has_blocks: bool
    gradients: str
    is_foreign: bool = False
    dense: tuple[str, str] | None = None

    def setting(self, name: str, value: object) -> str:
        """As the user would write it."""
        text = f"{name}={value!r}"
        if self is STAN and name in _COMMAND_LINE:
            return f"{text} ({_COMMAND_LINE[name]}={value} on CmdStan's command line)"
        if self in (PYMC, _PYMC_NUTPIE) and name != self.acceptance:
            return f"pm.sample(nuts={{{name!r}: {value!r}}})"
        return text


NUMPYRO = Dialect(
    "NumPyro",
    "NUTS(model, **finding.fix)",
    "max_tree_depth",
    "target_accept_prob",
    "init_params",
    has_blocks=True,
    gradients="pass the MCMC itself or lw.to_arviz(mcmc), from NUTS or HMC with gradients=True",
)
BLACKJAX = Dialect(
    "BlackJAX",
    "run_blackjax(..., **finding.fix)",
    "max_num_doublings",
    "target_acceptance_rate",
    "position",
    has_blocks=False,
    gradients="sample with lw.run_blackjax and gradients=True",
)
NUTPIE = Dialect(
    "nutpie",
    "nutpie.sample(compiled, **finding.fix)",
    "maxdepth",
    "target_accept",
    "init_mean",
    has_blocks=False,
    gradients="give nutpie store_gradient=True and store_unconstrained=True",
    is_foreign=True,
    dense=("adaptation", "low_rank"),
)
# CmdStanPy's names, which CmdStanR shares.
STAN = Dialect(
    "Stan",
    "model.sample(data, **finding.fix)",
    "max_treedepth",
    "adapt_delta",
    "inits",
    has_blocks=False,
    gradients=(
        "set CmdStan's diagnostic_file, or CmdStanPy's save_diagnostics=True (save_latent_dynamics "
        "before 2.0), and pass those files too"
    ),
    is_foreign=True,
    dense=("metric", "dense_e"),
)
_COMMAND_LINE = {"max_treedepth": "max_depth", "adapt_delta": "delta"}
PYMC = Dialect(
    "PyMC",
    "pm.sample(nuts=finding.fix)",
    "max_treedepth",
    "target_accept",
    "initvals",
    has_blocks=False,
    gradients=(
        "sample with lw.MCMC(NUTS(lw.from_pymc(model)), ...), or give nutpie store_gradient=True "
        "and store_unconstrained=True"
    ),
    is_foreign=True,
)
# pm.sample hands these on to the library that it calls.
_PYMC_NUTPIE = NUTPIE._replace(
    call=PYMC.call,
    start=PYMC.start,
    gradients=(
        "use pm.sample(nuts={'store_gradient': True}, idata_kwargs={'include_transformed': True})"
    ),
)
_THROUGH_PYMC = {
    "pymc.nutpie": _PYMC_NUTPIE,
    "pymc.numpyro": PYMC._replace(max_depth=NUMPYRO.max_depth),
    "pymc.blackjax": PYMC._replace(max_depth=BLACKJAX.max_depth),
}
_DIALECTS = {"blackjax": BLACKJAX, "nutpie": NUTPIE, "cmdstan": STAN, "pymc": PYMC}


def dialect_of(sampler: str) -> Dialect:
    """``sampler`` is the trace's attribute: ``"NUTS"`` for NumPyro, else like ``"nutpie.nuts"``."""
    return _THROUGH_PYMC.get(sampler) or _DIALECTS.get(sampler.partition(".")[0], NUMPYRO)


class Language(NamedTuple):
    """How a model is changed and checked.

    Attributes:
        non_centring: How to non-centre ``{site}``, if its prior is normal.
        check: What tests the gradient.
        find_nan: What finds the operation that gives a NaN.
        profile: What shows where a gradient's time goes.
    """

    non_centring: str
    check: str
    find_nan: str
    profile: str


NUMPYRO_MODEL = Language(
    "For a normal prior: "
    + code(
        "from numpyro.handlers import reparam",
        "from numpyro.infer.reparam import LocScaleReparam",
        "model = reparam(model, {{{site!r}: LocScaleReparam(0)}})",
    ),
    "lw.check(model)",
    "lw.check(model, points=draws)",
    "lw.benchmark(model)",
)
PYMC_MODEL = Language(
    "For pm.Normal({site!r}, mu, sigma), sample a standard normal z of the same shape, and write "
    "pm.Deterministic({site!r}, mu + sigma * z).",
    "lw.check(lw.from_pymc(model))",
    "model.debug()",
    "lw.benchmark(lw.from_pymc(model))",
)
STAN_MODEL = Language(
    "For {site} ~ normal(mu, sigma), declare it with <offset=mu, multiplier=sigma>.",
    "CmdStan's diagnose method",
    "print() in the Stan program",
    "Stan's profile statement",
)
# A bare density, or a trace that does not say what the model was written in.
ANY_MODEL = Language("", "finite differences", "the density at those draws", "A profiler")
_LANGUAGES = {
    "pymc": PYMC_MODEL,
    "bambi": PYMC_MODEL._replace(
        non_centring="For a group-specific term, use bmb.Model(..., noncentered=True)."
    ),
    "stan": STAN_MODEL,
}


def language_of(library: str, dialect: Dialect) -> Language:
    """``library`` is the trace's ``model_library`` attribute."""
    if dialect is BLACKJAX:
        return NUMPYRO_MODEL._replace(non_centring="")
    return _LANGUAGES.get(library, ANY_MODEL if dialect.is_foreign else NUMPYRO_MODEL)
