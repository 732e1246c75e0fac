"""Numerical machinery that knows nothing of models."""
