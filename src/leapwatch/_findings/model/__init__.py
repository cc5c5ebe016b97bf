"""Detectors that evaluate the model, and need no draws."""
