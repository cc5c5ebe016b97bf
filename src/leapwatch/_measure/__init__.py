"""Everything that runs a model: wrappers, the chunked driver, the benchmark."""
