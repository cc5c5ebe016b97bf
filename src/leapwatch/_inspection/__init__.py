"""What a model shows when it is evaluated: a `Target` is its density on one flat vector.

An `Inspection` holds the points at which it is examined. The other files are tools that work on
such points, such as `climb` and `find_origin`.
"""
