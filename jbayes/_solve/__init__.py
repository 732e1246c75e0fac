"""Newton's method, multistart, quadrature and the optax loop."""
