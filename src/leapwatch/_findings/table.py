"""Every detector, in the order of a report: causes before symptoms, wrong answers before slow ones.

To add a finding, write its detector in a file of its own, and give it a row here.
"""

from leapwatch._findings.detector import Detector, Effect
from leapwatch._findings.draws import (
    bias,
    correlation,
    derived,
    divergences,
    few_floats,
    funnel,
    label_switching,
    low_energy,
    max_depth,
    mirror,
    mixing,
    nonfinite,
    not_arrived,
    runaway,
    scale,
    separate_modes,
    source,
    stuck,
)
from leapwatch._findings.evidence import Need, Stage
from leapwatch._findings.model import (
    broadcast,
    clamped_index,
    far_start,
    improper,
    large_program,
    no_data,
    no_gradient,
    nonfinite_gradient,
    precision,
    saturated,
    stiffness,
    values,
    wrong_gradient,
)
from leapwatch._findings.shape import (
    centred,
    circular,
    latent_normal,
    missed_mode,
    non_centred,
    prior_conflict,
    shared_variance,
    symmetry,
)

_CHECK, _LIVE, _DIAGNOSE = Stage.CHECK, Stage.LIVE, Stage.DIAGNOSE
_GRADIENTS = Need.MANY_DRAWS | Need.GRADIENTS
_BOTH = _GRADIENTS | Need.POSITIONS

# What is left to say when no cause is found.
_SLOWNESS = ("max depth", "chains disagree", "too few draws")
_SYMPTOMS = (*_SLOWNESS, "low energy")
_MASS_MATRIX = ("scale in warmup", "scale", "correlation")
_SHAPES = ("shared variance", "centred", "latent normal", "non-centred", "symmetry", "funnel")
_MODES = ("label switching", "missed mode", "trapped chains", "mirror", "separate modes")
_GEOMETRY = (*_SHAPES, *_MASS_MATRIX, *_SYMPTOMS)
# Chains that are away from the posterior's mass say nothing of it.
_POSTERIOR = ("prior conflict", *_GEOMETRY, "bias")
# A fault in the model can look like any of these, and has to be cured first.
_SAMPLING = ("not arrived", "circular", *_MODES, *_POSTERIOR)
# These mean something only where the density is finite and smooth.
_SUBTLE = ("far start", "saturated start", "no gradient", "stiffness")
_NUMBERS = ("precision", "wrong gradient", *_SUBTLE, "few floats")
_NONFINITE = ("undefined", "nonfinite gradient", "nonfinite draws")
_DIVERGENCES = ("wall", "divergences")

# fmt: off
TABLE = (
    # The model's code and data.
    Detector("no data", no_data.detect, Need.MODEL, _CHECK | _DIAGNOSE,
        Effect.NOT_AS_MEANT, "no data reach it, so the draws are from the prior",
        explains=("prior conflict",)),
    Detector("bad data", values.detect_bad_data, Need.DENSITY, _CHECK,
        bottleneck="code",
        explains=("improper", *_NONFINITE, *_NUMBERS)),
    Detector("broadcast", broadcast.detect, Need.MODEL, _CHECK | _DIAGNOSE,
        Effect.BIASED, "observations count many times over", "code",
        explains=_SAMPLING, causes=_DIVERGENCES),
    Detector("failed start", values.detect_failed_start, Need.DENSITY, _CHECK,
        bottleneck="code",
        explains=("improper", *_SUBTLE), explains_locally=("undefined",)),
    Detector("improper", improper.detect, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "the posterior is improper", "code",
        explains=(*_NONFINITE, "saturated", *_NUMBERS, *_SAMPLING), causes=_DIVERGENCES),
    Detector("undefined", values.detect_at_given_points, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "the density is not finite in places", "code",
        explains=("saturated", *_SUBTLE, "nonfinite draws", *_SYMPTOMS),
        causes=(*_DIVERGENCES, "bias")),
    Detector("nonfinite gradient", nonfinite_gradient.detect, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "the gradient is not finite in places", "code",
        explains=("saturated", *_SUBTLE, "nonfinite draws", *_SYMPTOMS),
        causes=(*_DIVERGENCES, "bias")),
    Detector("saturated", saturated.detect_at_draws, Need.DENSITY, _DIAGNOSE,
        Effect.BIASED, "the likelihood is clamped", "code",
        explains=(*_NUMBERS, "nonfinite draws", *_SAMPLING), causes=_DIVERGENCES),
    Detector("precision", precision.detect, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "floats are too coarse", "code",
        explains=(*_NUMBERS, *_SAMPLING), causes=_DIVERGENCES),
    Detector("wrong gradient", wrong_gradient.detect, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "the gradient is wrong", "code",
        explains=("clamped index", *_SUBTLE, *_SAMPLING), causes=_DIVERGENCES),
    Detector("clamped index", clamped_index.detect, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "an index is out of bounds", "code",
        explains=("prior conflict",)),
    Detector("far start", far_start.detect, Need.DENSITY, _CHECK | _DIAGNOSE,
        bottleneck="code",
        explains=(*_NUMBERS, *_SAMPLING), causes=_DIVERGENCES),
    Detector("saturated start", saturated.detect_at_starts, Need.DENSITY, _CHECK | _DIAGNOSE,
        Effect.BIASED, "the likelihood is clamped", "code",
        explains=(*_NUMBERS, *_SAMPLING), causes=_DIVERGENCES),
    Detector("no gradient", no_gradient.detect, Need.MODEL, _CHECK | _DIAGNOSE,
        bottleneck="code",
        explains=("stiffness", *_SAMPLING), causes=_DIVERGENCES),
    Detector("large program", large_program.detect, Need.MODEL, _CHECK,
        bottleneck="compile"),
    Detector("stiffness", stiffness.detect, Need.DENSITY, _CHECK,
        bottleneck="geometry"),

    # Bad numbers, as the draws show them.
    Detector("runaway", runaway.detect, Need.DRAWS, _DIAGNOSE,
        Effect.BIASED, "the posterior may be improper", "code",
        explains=("nonfinite draws", "few floats", *_SAMPLING), causes=_DIVERGENCES),
    Detector("nonfinite draws", nonfinite.detect, Need.NOTHING, _DIAGNOSE,
        Effect.BIASED, bottleneck="code",
        explains=_SYMPTOMS, causes=(*_DIVERGENCES, "bias")),
    Detector("few floats", few_floats.detect, Need.DRAWS, _DIAGNOSE,
        Effect.BIASED, "floats are too coarse", "code",
        explains=_SAMPLING, causes=_DIVERGENCES),

    # Chains that are not where the mass is.
    Detector("circular", circular.detect, _BOTH, _DIAGNOSE,
        Effect.BIASED, "an angle is cut off at the end of its interval", "geometry",
        explains=_SAMPLING, causes=_DIVERGENCES),
    Detector("not arrived", not_arrived.detect, Need.DRAWS | Need.GRADIENTS, _LIVE | _DIAGNOSE,
        Effect.BIASED, "the chains have not reached the posterior", "geometry", is_tunable=True,
        explains=(*_MODES, *_POSTERIOR), causes=_DIVERGENCES),
    Detector("label switching", label_switching.detect, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.BIASED, "the chains label the components differently", "geometry",
        explains=(*_MODES, *_POSTERIOR)),
    Detector("missed mode", missed_mode.detect, _BOTH, _DIAGNOSE,
        Effect.BIASED, "the chains miss a mode", "geometry",
        explains=(*_MODES, *_POSTERIOR), causes=_DIVERGENCES),
    Detector("trapped chains", separate_modes.detect_trapped, Need.MANY_DRAWS, _LIVE | _DIAGNOSE,
        Effect.BIASED, "some chains are trapped in a minor mode", "geometry",
        explains=(*_MODES, *_POSTERIOR), causes=_DIVERGENCES),
    Detector("mirror", mirror.detect, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.BIASED, "the chains are in modes of opposite sign", "geometry",
        explains=(*_MODES, *_POSTERIOR)),
    Detector("stuck", stuck.detect, Need.DRAWS, _LIVE | _DIAGNOSE,
        Effect.BIASED, "a chain or a site is stuck", "geometry",
        explains_locally=("chains disagree",), causes=_DIVERGENCES),
    Detector("prior conflict", prior_conflict.detect, _BOTH, _DIAGNOSE,
        Effect.NOT_AS_MEANT, "a prior holds the posterior away from the data"),
    Detector("scale in warmup", scale.detect_in_warmup, _GRADIENTS, _LIVE,
        bottleneck="geometry", is_tunable=True,
        explains=(*_SHAPES, "separate modes")),
    Detector("wall", divergences.detect_wall, Need.NOTHING, _DIAGNOSE,
        Effect.BIASED, "transitions diverged", "geometry",
        explains=("divergences", *_GEOMETRY)),

    # The posterior's shape.
    Detector("shared variance", shared_variance.detect, _BOTH, _LIVE | _DIAGNOSE,
        bottleneck="geometry",
        explains=(*_SHAPES, "separate modes", "scale", *_SYMPTOMS),
        explains_locally=("correlation", "bias"), causes=("divergences", "bias")),
    Detector("symmetry", symmetry.detect, _BOTH, _LIVE | _DIAGNOSE,
        bottleneck="geometry",
        explains=(*_SHAPES, "separate modes", "scale", *_SYMPTOMS),
        explains_locally=("correlation", "bias"), causes=("divergences", "bias")),
    Detector("separate modes", separate_modes.detect, Need.MANY_DRAWS, _LIVE | _DIAGNOSE,
        Effect.BIASED, "the chains are in separate modes", "geometry",
        explains=_SYMPTOMS),
    Detector("centred", centred.detect, _BOTH, _LIVE | _DIAGNOSE,
        Effect.BIASED, "a funnel's neck is undersampled", "geometry", is_tunable=True,
        explains=(*_SHAPES, "scale", *_SYMPTOMS),
        explains_locally=("correlation",), causes=("divergences", "bias")),
    Detector("latent normal", latent_normal.detect, _BOTH, _LIVE | _DIAGNOSE,
        bottleneck="geometry", is_tunable=True,
        explains=(*_SHAPES, *_MASS_MATRIX, *_SYMPTOMS),
        explains_locally=("bias",), causes=("divergences", "bias")),
    Detector("non-centred", non_centred.detect, _BOTH, _LIVE | _DIAGNOSE,
        bottleneck="geometry", is_tunable=True,
        explains=(*_SHAPES, "scale", *_SYMPTOMS),
        explains_locally=("correlation", "bias"), causes=("divergences", "bias")),
    Detector("funnel", funnel.detect, _GRADIENTS, _LIVE | _DIAGNOSE,
        Effect.BIASED, "a funnel's neck is undersampled", "geometry", is_tunable=True,
        explains=_SYMPTOMS,
        explains_locally=("correlation",), causes=("divergences", "bias")),

    # Signs of bias whose cause is not known.
    Detector("divergences", divergences.detect, Need.NOTHING, _DIAGNOSE,
        Effect.BIASED, "transitions diverged", "geometry", is_tunable=True,
        explains=("chains disagree", "too few draws")),
    Detector("bias", bias.detect, _GRADIENTS, _DIAGNOSE,
        Effect.BIASED, "the draws do not fit their gradients",
        explains=("max depth",)),

    # What only slows the run.
    Detector("scale", scale.detect, _GRADIENTS, _DIAGNOSE,
        bottleneck="geometry", is_tunable=True,
        explains=_SLOWNESS, causes=("divergences", "bias")),
    Detector("correlation", correlation.detect, _GRADIENTS, _LIVE | _DIAGNOSE,
        bottleneck="geometry", is_tunable=True,
        explains=_SLOWNESS, causes=("divergences", "bias")),
    Detector("max depth", max_depth.detect, Need.DRAWS, _DIAGNOSE,
        bottleneck="geometry", is_tunable=True,
        explains=_SYMPTOMS),

    # The requirements that no cause above has accounted for.
    Detector("low energy", low_energy.detect, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.BIASED, "E-BFMI is low", "geometry",
        explains=_SYMPTOMS),
    Detector("chains disagree", mixing.detect_disagreement, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.BIASED, bottleneck="geometry",
        explains=_SYMPTOMS),
    Detector("too few draws", mixing.detect_too_few_draws, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.TOO_FEW_DRAWS),
    Detector("origin", source.detect_origin, Need.NOTHING, _DIAGNOSE, Effect.BIASED),
    Detector("unjudged chains", source.detect_unjudged_chains, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.BIASED),
    Detector("unjudged sites", source.detect_unjudged_sites, Need.MANY_DRAWS, _DIAGNOSE,
        Effect.BIASED),
    Detector("derived", derived.detect, Need.NOTHING, _DIAGNOSE),
)
# fmt: on
