"""Gaussians by their precision."""
