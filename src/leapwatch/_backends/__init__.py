"""What the driver needs of each sampling library: a `Sampler` and a `Setup`."""
