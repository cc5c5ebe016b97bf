"""The one reading of a NumPyro model.

A `Model` gives the log-density that NUTS sees, and describes each `Site`. A `Layout` maps sites to
the columns of a flat vector, and a `Place` is the user's line behind a site or an operation.
"""
