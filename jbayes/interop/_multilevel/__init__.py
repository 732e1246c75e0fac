"""From a formula with a family, group effects, splines or latent series to a ``Model``, and from draws to labels."""
