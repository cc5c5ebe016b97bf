"""`compare`: which of several runs is quicker, and whether they sampled the same posterior.

``shared`` finds the sites that the runs have in common. ``costs`` and ``agreement`` measure on
those, ``wording`` says what follows, and ``result`` holds the `Comparison`.
"""
