"""NumPyro models as programs."""
