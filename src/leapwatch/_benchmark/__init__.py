"""`benchmark`: the cost of a log-density alone, outside any sampler.

A `Subject` is compiled into `Repeats`, which are timed in rounds within a `Budget`. The figures
come back as a `Benchmark`. ``rewrites`` tries the cures for slow code, for `diagnose` too.
"""
