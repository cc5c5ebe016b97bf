"""Slow code that has a known cure. Each is rewritten in the traced program, and tried."""
