"""`timed` and `timed_density`, which time a function inside a loop that we do not drive.

A `Wrapper` hangs a tap off the function's inputs, and the tap calls the host at each evaluation.
"""
