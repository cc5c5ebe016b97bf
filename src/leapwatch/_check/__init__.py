"""`check`: the detectors that need no draws."""
