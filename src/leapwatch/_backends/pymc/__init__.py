"""A PyMC model as a NumPyro model.

``variables`` reads what PyMC's model declares, ``graph`` runs it in JAX, and a `PymcModel` makes a
site of each variable. Only ``api`` can be imported without PyMC.
"""
