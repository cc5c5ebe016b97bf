"""Export to ArviZ, and storage."""
