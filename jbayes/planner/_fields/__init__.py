"""Latent Gaussian fields: group effects, paths and maps, with the few hyperparameters that shape them.

``structure`` finds a field in the graph. ``design`` reads its sparse design from the data, ``approximation`` fits a
Gaussian to it, and ``kernel`` samples the model's own density in the coordinates that this Gaussian makes white.
"""
