"""Newton's method for modes and for roots, multistart, quadrature, the optax loop, leapfrog, and a short chain."""
