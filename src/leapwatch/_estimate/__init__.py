"""Running estimates from (count, seconds) pairs. Knows nothing of JAX."""
