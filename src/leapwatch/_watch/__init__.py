"""`watch`: follows other people's calls of NumPyro's ``MCMC.run`` and of ``pm.sample``.

``api`` opens a `Block`, and ``patches`` puts the blocks in those calls' way. Neither imports JAX.
``twin`` makes a NumPyro run with a `MCMC` of ours, and ``pymc`` has PyMC's samplers.
"""
