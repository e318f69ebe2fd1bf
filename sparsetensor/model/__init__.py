"""Operations on a whole model: `sparsify`, `densify`, `summary`, `fallbacks`, and support for sharding."""
