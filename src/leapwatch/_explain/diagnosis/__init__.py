"""What the draws and gradients of a finished run say about it."""
