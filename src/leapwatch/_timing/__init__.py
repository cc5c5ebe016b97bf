"""Turns counts and seconds into estimates. It knows nothing of JAX.

A `RunningEstimate` gives an `Estimate`. A `Meter` (under our driver) or `Ticks` (in other people's
loops) gathers those into a `Timing`, and a `Progress` carries one to the callbacks.
"""
