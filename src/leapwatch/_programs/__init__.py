"""Compiled programs that serve any data, and last from one process to the next.

``lifting`` takes the numbers out of a traced program, and leaves a `Routine` of ``steps``.
``shared`` compiles that once for each structure, and ``disk`` keeps the result.
"""
