"""A warmup that learns a change of variables, in which the posterior is near a standard normal.

``wiring`` finds what can be recentred, ``transform`` applies the change, and ``kernel`` samples
through it. ``state`` has the types. Warmup runs in windows, and between two the chains meet:
``adaptation`` has ``judge`` read the window and ``plan`` decide what comes next, and has
``centring``, ``metric`` and ``steps`` fit the transform and the step size anew.
"""
