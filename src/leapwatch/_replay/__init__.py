"""`replay`: the leapfrog steps of one transition, computed again.

`find_transition` locates it in a run. An `Integrator` retraces it as a `Trajectory`, and finds the
cause of a divergence.
"""
