"""The one table of each library's words, and the step that puts a finding into them.

The sampler and the model vary apart: nutpie samples PyMC's models and Stan's, and NumPyro samples
PyMC's. So a run's words are NumPyro's, overlaid by its sampler's and then by its model's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace

from leapwatch._report.phrases import code, rounded, sentences
from leapwatch._report.report import Finding
from leapwatch._types import Options

_LONGEST_SETTING = 120
_WATCH_TUNED = "lw.watch(tune=True), or leapwatch run --tune"
_TABLE: dict[str, Options] = {
    "numpyro": {
        "library": "NumPyro",
        # Whether leapwatch only reads its output, and whether it has dense blocks by site.
        "is_foreign": False,
        "has_blocks": True,
        # Whether all that is known of its time is the sum of its chains' iterations.
        "is_summed": False,
        # Whether the user writes the model's code, and so can be told to edit it.
        "is_editable": True,
        # For each of NumPyro's arguments that a library has, its name or its name and value.
        "arguments": None,
        "spelling": "{name}={value!r}",
        "call": "NUTS(model, **finding.fix)",
        "start": "init_params",
        "tune": "",
        "hard_matrix": "",
        "adapt_mass": "adapt_mass_matrix=True",
        "float64": "call numpyro.enable_x64()",
        "gradients": (
            "pass the MCMC itself or lw.to_arviz(mcmc), from NUTS or HMC with gradients=True"
        ),
        "no_replay": (
            "Only a replay tells a step that is too long from a NaN in the model: sample with "
            "lw.MCMC and NUTS or HMC, and diagnose that object."
        ),
        "check": "lw.check(model)",
        "find_nan": "lw.check(model, points=draws)",
        "profile": "lw.benchmark(model)",
        "non_centring": "For a normal prior: "
        + code(
            "from numpyro.handlers import reparam",
            "from numpyro.infer.reparam import LocScaleReparam",
            "model = reparam(model, {{{site!r}: LocScaleReparam(0)}})",
        ),
        "centring": "sample that product itself, with dist.Normal(0, its scale)",
        "centring_walk": "sample the path itself, with dist.GaussianRandomWalk(its scale, ...)",
        "draws": "dict(mcmc.get_samples())",
        "ordering": (
            "give it dist.ImproperUniform(dist.constraints.ordered_vector, ...), and add its "
            "present prior with numpyro.factor"
        ),
        "weights": "numpyro.handlers.scale(scale=counts) around that site alone",
        "observed": "obs=",
        "normal": "dist.Normal",
        "marginal": "dist.MultivariateNormal(m, C + noise**2 * jnp.eye(len(C)))",
        "zero_sum": "dist.ZeroSumNormal",
        "where": "jnp.where",
        "log_tail": (
            "jax.scipy.special.log_ndtr(-z) for a normal, or jax.nn.log_sigmoid(-x) for a logistic"
        ),
        "sigmoid": "jax.nn.sigmoid",
        "softplus": "jax.nn.softplus",
        "vector_site": "one site in a numpyro.plate",
        "scan": "jax.lax.scan",
        "scan_of_sites": "numpyro.contrib.control_flow.scan",
        "cholesky": (
            "L = jnp.linalg.cholesky(K). Then inv(K) @ b is jax.scipy.linalg.cho_solve((L, True), "
            "b), and log det K is 2 * jnp.log(jnp.diag(L)).sum()."
        ),
        "leave_out": "Drop it, or mask it with numpyro.handlers.mask.",
        "default_start": "The default start ignores the prior, and lies midway between any bounds.",
        "unknown_line": "an unknown line",
    },
    "untuned": {"tune": "lw.MCMC(..., tune=True)"},
    "blackjax": {
        "library": "BlackJAX",
        "has_blocks": False,
        "arguments": {
            "max_tree_depth": "max_num_doublings",
            "target_accept_prob": "target_acceptance_rate",
            "inverse_mass_matrix": "inverse_mass_matrix",
            "adapt_mass_matrix": "adapt_mass_matrix",
        },
        "call": "run_blackjax(..., **finding.fix)",
        "start": "position",
        "gradients": "sample with lw.run_blackjax and gradients=True",
        "non_centring": "",
    },
    "foreign": {
        "is_foreign": True,
        "is_summed": True,
        "has_blocks": False,
        "adapt_mass": "a metric that adapts",
        "float64": "switch to float64",
        "no_replay": (
            "The draws do not tell a step that is too long from a NaN in the model. If the density "
            "is finite and smooth there, try {trial}."
        ),
        "check": "finite differences",
        "find_nan": "the density at those draws",
        "profile": "A profiler",
        "draws": "{name: x.values for name, x in trace.posterior.items()}",
        "ordering": "constrain it to increase",
        "non_centring": "",
    },
    "nutpie": {
        "library": "nutpie",
        "arguments": {
            "max_tree_depth": "maxdepth",
            "target_accept_prob": "target_accept",
            "low_rank": ("adaptation", "low_rank"),
        },
        "start": "init_mean",
        "gradients": "give nutpie store_gradient=True and store_unconstrained=True",
    },
    # CmdStanPy's names, which CmdStanR shares.
    "cmdstan": {
        "library": "Stan",
        "arguments": {
            "max_tree_depth": "max_treedepth",
            "target_accept_prob": "adapt_delta",
            "dense_mass": ("metric", "dense_e"),
        },
        "spelling max_treedepth": "{name}={value} (max_depth={value} on CmdStan's command line)",
        "spelling adapt_delta": "{name}={value} (delta={value} on CmdStan's command line)",
        "start": "inits",
        "hard_matrix": (
            " For that gain, also warm up for longer and bring these parameters to unit scale."
        ),
        "gradients": (
            "set CmdStan's diagnostic_file, or CmdStanPy's save_diagnostics=True "
            "(save_latent_dynamics before 2.0), and pass those files too"
        ),
    },
    "pymc": {
        "library": "PyMC",
        "arguments": {"max_tree_depth": "max_treedepth", "target_accept_prob": "target_accept"},
        "spelling": "pm.sample(nuts={{{name!r}: {value!r}}})",
        "spelling target_accept": "{name}={value}",
        "start": "initvals",
        "gradients": (
            "pass the model too, as in lw.diagnose(trace, model=model), or give nutpie "
            "store_gradient=True and store_unconstrained=True"
        ),
    },
    "pymc model": {
        "check": "lw.check(model)",
        "find_nan": "model.debug()",
        "profile": "lw.benchmark(model)",
        "non_centring": (
            "For pm.Normal({site!r}, mu, sigma), sample a standard normal z of the same shape, and "
            "write pm.Deterministic({site!r}, mu + sigma * z)."
        ),
        "centring": "sample that product itself, with pm.Normal(..., sigma=its scale)",
        "centring_walk": "sample the path itself, with pm.GaussianRandomWalk(sigma=its scale)",
        "ordering": "give it transform=pm.distributions.transforms.ordered, and a sorted initval",
        "weights": "a pm.Potential of counts * pm.logp(...)",
        "observed": "observed=",
        "normal": "pm.Normal",
        "marginal": "pm.MvNormal(..., mu=m, cov=C + noise**2 * np.eye(n))",
        "zero_sum": "pm.ZeroSumNormal",
        "where": "pm.math.switch",
        "log_tail": "pm.Censored, or pm.logcdf of the mirrored value",
        "sigmoid": "pm.math.sigmoid",
        "softplus": "pm.math.log1pexp",
        "vector_site": "one variable with dims or a shape",
        "scan": "pytensor.scan",
        "scan_of_sites": "a time series such as pm.AR",
        "cholesky": (
            "L = pt.linalg.cholesky(K), with pytensor.tensor as pt. Then inv(K) @ b is "
            "pt.linalg.cho_solve((L, True), b), and log det K is 2 * pt.log(pt.diag(L)).sum()."
        ),
        "leave_out": "Drop it from the data.",
        "default_start": "PyMC's start is up to 1 from the initial value, in unconstrained space.",
    },
    "stan model": {
        "check": "CmdStan's diagnose method",
        "find_nan": "print() in the Stan program",
        "profile": "Stan's profile statement",
        "ordering": "declare it as an ordered vector",
        "non_centring": (
            "For {site} ~ normal(mu, sigma), declare it with <offset=mu, multiplier=sigma>."
        ),
    },
}
# pm.sample hands its settings on to the library that it calls.
_TABLE["pymc.nutpie"] = {
    "library": "nutpie",
    "arguments": _TABLE["nutpie"]["arguments"],
    "gradients": (
        "use pm.sample(nuts={'store_gradient': True}, idata_kwargs={'include_transformed': True})"
    ),
}
for _name, _depth in (("numpyro", "max_tree_depth"), ("blackjax", "max_num_doublings")):
    _TABLE[f"pymc.{_name}"] = {
        "arguments": _TABLE["pymc"]["arguments"] | {"max_tree_depth": _depth},
        "spelling": _TABLE["pymc"]["spelling"]
        + ", or before PyMC 6 nuts_sampler_kwargs={{'nuts_kwargs': {{{name!r}: {value!r}}}}}",
    }
# Our driver under pm.sample: in place of PyMC's own sampler or nutpie, and of NumPyro's.
_TABLE["watched pm.sample"] = _TABLE["pymc"] | {"has_blocks": False}
_TABLE["watched pm.sample"]["draws"] = _TABLE["foreign"]["draws"]
_TABLE["watched pymc"] = _TABLE["watched pm.sample"] | _TABLE["pymc.numpyro"]
# Their sampler, in a fit that something keeps from being tuned, and in any other.
_TABLE["watched untunable"] = {"is_summed": False}
_TABLE["watched tunable"] = {"is_summed": False, "tune": _WATCH_TUNED}
_TABLE["bambi model"] = _TABLE["pymc model"] | {
    "non_centring": "For a group-specific term, use bmb.Model(..., noncentered=True).",
    "is_editable": False,
    "unknown_line": "the formula",
}


@dataclass(frozen=True)
class Draft(Finding):
    """A finding in no library's words: its ``message`` is the evidence alone.

    Its ``fix`` holds every remedy under NumPyro's name, and each library keeps those that it has.

    Attributes:
        advice: A template, which is never made from a user's text. It can name the table's rows,
            the ``facts``, the first two sites as ``site`` and ``scale``, the fix as ``setting``,
            the ``trial`` and the gain as ``fewer``.
        otherwise: The template to use where nothing is left of the fix.
        edit: A template for a change to the model's code. Where the library writes that code, the
            user is offered tuning instead.
        trial: A setting that may help, but that the evidence does not justify as the fix.
        gain: How many times fewer gradients the cure should take, where that can be told.
    """

    advice: str = ""
    otherwise: str = ""
    edit: str = ""
    facts: Mapping[str, object] = field(default_factory=dict)
    trial: Options = field(default_factory=dict)
    gain: float | None = None


class Phrasebook(SimpleNamespace):
    """The table's rows as attributes. ``sampler`` is like ``"NUTS"`` or ``"nutpie.nuts"``."""

    def __init__(
        self, sampler: str = "", model_library: str = "", tuned: bool = False, watched: str = ""
    ) -> None:
        library = sampler.partition(".")[0]
        layers = ["numpyro"]
        if sampler in ("NUTS", "HMC") and not tuned:
            layers.append("untuned")
        if library in ("nutpie", "cmdstan", "pymc"):
            layers.append("foreign")
        layers += [library, sampler, f"watched {watched}", f"{model_library} model"]
        for layer in layers:
            vars(self).update(_TABLE.get(layer, {}))
        if watched and self.tune:
            self.tune: str = _WATCH_TUNED

    @classmethod
    def of(cls, attrs: Options) -> "Phrasebook":
        """From a trace's attributes."""
        names = (str(attrs.get(name, "")) for name in ("sampler", "model_library"))
        return cls(
            next(names), next(names), bool(attrs.get("tuned")), str(attrs.get("watched", ""))
        )

    @property
    def or_tune(self) -> str:
        return f" Warmup can change the variables for you: {self.tune}." if self.tune else ""

    @property
    def for_gradients(self) -> str:
        return f"For gradients, {self.gradients}."

    def word(self, draft: Finding) -> Finding:
        if not isinstance(draft, Draft):
            return draft
        fix = self._translate(draft.fix)
        gain = f"about {rounded(draft.gain)}× " if draft.gain else ""
        facts = dict(zip(("site", "scale"), draft.sites, strict=False)) | {
            "setting": self._setting(fix),
            "trial": self._setting(self._translate(draft.trial)),
            "fewer": f"{gain}fewer gradients",
            "or_tune": self.or_tune,
            **draft.facts,
        }
        template = draft.advice if fix else draft.otherwise or draft.advice
        if self.is_editable:
            template = sentences(template, draft.edit)
        elif draft.edit and "{or_tune}" not in template:
            template += "{or_tune}"
        # A row can be a template too, so only the rows that this one names are filled in.
        rows = {k: v.format_map(facts) for k, v in vars(self).items() if f"{{{k}}}" in template}
        message = sentences(draft.message, template.format_map(rows | facts).strip())
        plain = {each.name: getattr(draft, each.name) for each in fields(Finding)}
        reparam = {} if self.is_foreign else draft.reparam
        return replace(Finding(**plain), message=message, fix=fix, reparam=reparam)

    def _translate(self, fix: Mapping[str, object]) -> Options:
        if self.arguments is None:
            return {name: value for name, value in fix.items() if name != "low_rank"}
        known = [(self.arguments[k], value) for k, value in fix.items() if k in self.arguments]
        return dict(own if isinstance(own, tuple) else (own, value) for own, value in known)

    def _setting(self, fix: Options) -> str:
        """The first argument as the user would write it, unless the fix holds a matrix."""
        name, value = next(iter(fix.items()), ("", None))
        if "inverse_mass_matrix" in fix or len(str(value)) > _LONGEST_SETTING:
            return f"the mass matrix in finding.fix, as in {self.call}"
        return vars(self).get(f"spelling {name}", self.spelling).format(name=name, value=value)
