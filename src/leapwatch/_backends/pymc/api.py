"""`from_pymc`. PyMC is imported only when it is called."""

from leapwatch._model.translated import Translated


def from_pymc(model: object) -> Translated:
    """Make a NumPyro model of a PyMC or Bambi model, through PyTensor's translation to JAX.

    Each free variable becomes a latent site under its own name, with PyMC's transform. Data are
    read now: after ``pm.set_data``, call this again. As PyMC's own JAX samplers do, it switches
    JAX to float64 for the process, unless PyTensor's ``floatX`` is float32.

    Args:
        model: A ``pymc.Model`` or a ``bambi.Model``. The draws of a Bambi model mean what those
            of its ``fit`` do.

    Returns:
        A model that takes no arguments. leapwatch starts its chains where PyMC would; under
        NumPyro's own ``MCMC``, pass its ``init_strategy`` attribute to the kernel for that.

    Raises:
        ValueError: If a free variable is discrete, or an operation has no JAX form.
    """
    try:
        import pymc
    except ModuleNotFoundError as error:
        error.add_note('from_pymc needs PyMC: pip install "pymc>=5.28,<7"')
        raise
    from leapwatch._backends.pymc.model import PymcModel
    from leapwatch._backends.pymc.snapshot import take_snapshot

    if any(kind.__module__ == "bambi.models" for kind in type(model).__mro__):
        from leapwatch._backends.pymc.bambi import bambi_snapshot

        return PymcModel("bambi", bambi_snapshot(model))
    if not isinstance(model, pymc.Model):
        raise TypeError(
            f"from_pymc takes a pymc.Model or a bambi.Model, not {type(model).__name__}. If a "
            "function builds the model, pass what it returns."
        )
    return PymcModel("pymc", take_snapshot(model))
