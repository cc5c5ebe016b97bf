"""How advice names the parts of a model, in the library that the model was written in."""

from typing import NamedTuple

from leapwatch._model.translated import translation_of


class Wording(NamedTuple):
    """Names and phrases for findings. ``{scale}`` stands for a site's name."""

    normal: str
    centred: str
    walk: str
    zero_sum: str
    where: str
    sigmoid: str
    softplus: str
    vector_site: str
    scan: str
    scan_of_sites: str
    factor_argument: str
    leave_out: str
    default_start: str
    unknown_line: str


NUMPYRO_WORDING = Wording(
    normal="dist.Normal",
    centred="dist.Normal(mean, {scale})",
    walk="dist.GaussianRandomWalk({scale}, ...)",
    zero_sum="dist.ZeroSumNormal",
    where="jnp.where",
    sigmoid="jax.nn.sigmoid",
    softplus="jax.nn.softplus",
    vector_site="one site in a numpyro.plate",
    scan="jax.lax.scan",
    scan_of_sites="numpyro.contrib.control_flow.scan",
    factor_argument="scale_tril=",
    leave_out="Drop it, or mask it with numpyro.handlers.mask.",
    default_start="The default start ignores the prior, and lies midway between any bounds.",
    unknown_line="an unknown line",
)
PYMC_WORDING = Wording(
    normal="pm.Normal",
    centred="pm.Normal(..., mu=mean, sigma={scale})",
    walk="pm.GaussianRandomWalk(..., sigma={scale})",
    zero_sum="pm.ZeroSumNormal",
    where="pm.math.switch",
    sigmoid="pm.math.sigmoid",
    softplus="pm.math.log1pexp",
    vector_site="one variable with dims or a shape",
    scan="pytensor.scan",
    scan_of_sites="a time series such as pm.AR",
    factor_argument="chol=",
    leave_out="Drop it from the data.",
    default_start="PyMC's start is up to 1 from the initial value, in unconstrained space.",
    unknown_line="an unknown line",
)
_BY_LIBRARY = {"pymc": PYMC_WORDING, "bambi": PYMC_WORDING._replace(unknown_line="the formula")}


def wording_of(model: object) -> Wording:
    translated = translation_of(model)
    return _BY_LIBRARY[translated.library] if translated else NUMPYRO_WORDING
