"""Newton's method for modes and for roots, multistart, quadrature, the optax loop, and a short Metropolis chain."""
