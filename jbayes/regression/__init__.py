"""Linear models on basis functions."""
