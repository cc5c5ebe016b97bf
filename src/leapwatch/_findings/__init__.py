"""From evidence to findings and a verdict, for `check`, `diagnose` and the live line alike.

`Evidence` computes each shared quantity once. A detector reads it, and answers with an `Outcome`.
``table`` has a row for each detector, and ``resolver`` turns the outcomes into a `Diagnosis`.

The detectors are in ``model`` if they need only the model, in ``draws`` if they need only the run,
and in ``shape`` if they read both.
"""
