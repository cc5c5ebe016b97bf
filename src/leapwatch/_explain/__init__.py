"""Checks, findings and plots."""
