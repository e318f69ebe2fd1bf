"""What is done to a whole model: `sparsify`, `densify`, `summary` and `fallbacks`."""
