"""`MCMC`, `run_blackjax` and the stoppers.

Both samplers call `run_chains`, which joins the driver to the bar, callbacks and checkpoint.
"""
