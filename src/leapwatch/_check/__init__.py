"""`check`: faults in a model's data, density and gradient, found without sampling.

A `Target` is the model on one flat vector, and a `Point` is what it gives at one position. Each
question that is asked of them has a file.
"""
