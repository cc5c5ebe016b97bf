"""`diagnose` and `gradient_summary`.

``sampled`` gives the model behind a run, ``_findings`` finds what is wrong, ``bottleneck`` says
which factor of the wait to work on, and ``summary`` writes the report.
"""
