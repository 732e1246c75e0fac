"""The integrator of every Hamiltonian kernel, and the error at which it has diverged."""

from jbayes._solve.leapfrog import IntegratorState, leapfrog

__all__ = ["DIVERGENCE_THRESHOLD", "IntegratorState", "leapfrog"]

# An error in the energy above this is a divergence, as in Stan.
DIVERGENCE_THRESHOLD = 1000.0
