"""The ``leapwatch`` command.

``main`` reads its arguments. ``run`` watches a program, which ``program`` executes as Python would,
and ``runs`` saves its runs and reports on them.
"""
