"""Markov chains on finitely many states. ``matrix[i, j]`` is the probability of a step from state i to state j.

Rows must sum to 1 within 1e-6, and are then normalised. Under a trace nothing can be raised, so an invalid matrix gives
NaN, or paths of -1. The matrices, ``stationary`` and ``spectral_gap`` are differentiable.
"""

from jbayes.markov._analysis import detailed_balance_residual, is_irreducible, spectral_gap, stationary
from jbayes.markov._inputs import as_stochastic, normalize_rows
from jbayes.markov._matrices import acceptance_matrix, gibbs_matrix, metropolis_matrix
from jbayes.markov._simulate import simulate

__all__ = [
    "acceptance_matrix",
    "detailed_balance_residual",
    "gibbs_matrix",
    "is_irreducible",
    "metropolis_matrix",
    "simulate",
    "spectral_gap",
    "stationary",
]
