"""Bars and log lines. Knows nothing of NumPyro."""
