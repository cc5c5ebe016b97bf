"""Keeps a run on disk as it goes.

A `Checkpoint` decides when to save, and by ``identity`` whether a store is this run's. A
`StoredRun` keeps one run's record as `StoredRows` in `TraceFiles`, and the sampler's state as an
`Entry`. A long run also has its own copy of its rows, in a `ScratchFile`.
"""
