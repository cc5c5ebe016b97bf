"""Bars and log lines. It knows nothing of NumPyro.

A `Bar` follows a run, a `WrapperLine` a timed function, and a `TaskBar` a benchmark. Each draws on
a `Screen`: a terminal, a notebook or a log.
"""
