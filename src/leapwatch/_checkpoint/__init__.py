"""Keeps a run on disk as it goes.

A `Checkpoint` decides when to save, and by ``identity`` whether a store is this run's. A
`StoredRun` is one run's folder, made of checksummed `Entry` arrays.
"""
