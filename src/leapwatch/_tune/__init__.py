"""`tune`: proposes cures from a pilot's draws and gradients, tries each, and keeps the best.

`Draws` is what a pilot gives, `Candidate` a set of cures, `Trial` what it measured, and `Tuned`
the result. `search.py` decides what is tried.
"""
