"""`diagnose` and `gradient_summary`.

``columns`` turns a trace into a `Run`, ``evidence`` adds what only the model can tell, and
``verdict`` writes the report round the findings of ``_geometry``.
"""
