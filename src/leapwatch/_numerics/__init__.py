"""Numerical tools on plain NumPy arrays: ``curvature``, ``descent`` and ``laplace``.

All work on a potential, which is minus the log-density, and on its gradient, the *slope*.
"""
