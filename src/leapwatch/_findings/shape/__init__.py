"""Detectors that ask the model why the draws look as they do."""
