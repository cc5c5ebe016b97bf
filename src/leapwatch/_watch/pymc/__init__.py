"""``pm.sample`` under a watch.

PyMC reads its arguments, chooses its sampler and builds its result as ever. ``steps`` stands in
for the functions that it calls in between, and keeps a `Fit` for each call. ``own`` and ``nutpie``
each follow one sampler, or hand ``tuned``'s draws over in its form. ``numpyro`` serves the third.
"""
