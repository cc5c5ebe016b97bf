"""`from_pymc`. PyMC is imported only when it is called."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leapwatch._backends.pymc.snapshot import Snapshot
    from leapwatch._model.translated import Translated


def from_pymc(model: object) -> "Translated":
    """Make a NumPyro model of a PyMC or Bambi model, through PyTensor's translation to JAX.

    Each free variable becomes a latent site under its own name, with PyMC's transform. Each run
    reads the data anew, so it follows ``pm.set_data``. As PyMC's own JAX samplers do, a float64
    model switches JAX to float64 for the process, and one line on stderr says so. A float32 model
    changes nothing.

    Args:
        model: A ``pymc.Model`` or a ``bambi.Model``. The draws of a Bambi model mean what those
            of its ``fit`` do.

    Returns:
        A model that needs no arguments. leapwatch starts its chains where PyMC would; under
        NumPyro's own ``MCMC``, pass its ``init_strategy`` attribute to the kernel for that.

    Raises:
        ValueError: If a free variable is discrete, or an operation has no JAX form.
    """
    if not is_pymc(model):
        raise TypeError(
            f"from_pymc takes a pymc.Model or a bambi.Model, not {type(model).__name__}. If a "
            "function builds the model, pass what it returns."
        )
    from leapwatch._backends.pymc.model import PymcModel

    return PymcModel(*snapshot_of(model))


def snapshot_of(model: object) -> tuple[str, "Snapshot"]:
    """The name of the model's library, and the model as it is now."""
    if _is_from(model, "bambi.models"):
        from leapwatch._backends.pymc.bambi import bambi_snapshot

        return "bambi", bambi_snapshot(model)
    from leapwatch._backends.pymc.snapshot import take_snapshot

    return "pymc", take_snapshot(model)


def is_pymc(model: object) -> bool:
    """Whether this is a model of PyMC's or Bambi's. Asking imports neither."""
    return _is_from(model, "pymc.model.core") or _is_from(model, "bambi.models")


def as_model(model: Any) -> Any:
    """A PyMC or Bambi model translated, and anything else as it is."""
    return from_pymc(model) if is_pymc(model) else model


def _is_from(model: object, module: str) -> bool:
    return any(kind.__module__ == module for kind in type(model).__mro__)
