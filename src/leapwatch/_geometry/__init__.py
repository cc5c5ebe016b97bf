"""Findings from plain arrays of draws and gradients, which a `Run` holds.

Each kind of finding has a file, and `examine` puts them in order as a `Diagnosis`.
"""
