"""NumPyro: ``kernels`` steps and records them, ``start`` initialises a `Request`'s chains, and
``stock`` reads a run that NumPyro's own ``MCMC`` drove.
"""
