"""What draws and gradients show, as numbers. A `Run` holds them as plain arrays.

Nothing here knows of findings: ``_findings`` decides what the numbers mean.
"""
