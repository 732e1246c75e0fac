"""Finding the indices of a model that are out of range, which JAX would clamp without a word."""
