"""Markov chain kernels, for ``jb.sample(..., kernel=...)``."""

from jbayes.mcmc._discrete import enumeration, matrix_metropolis
from jbayes.mcmc._gibbs import gibbs
from jbayes.mcmc._hmc import hmc, mala
from jbayes.mcmc._independence import independence
from jbayes.mcmc._integer_walk import integer_walk
from jbayes.mcmc._kernel import Info, Kernel
from jbayes.mcmc._random_walk import random_walk
from jbayes.mcmc._user_moves import conditional, metropolis_hastings

__all__ = [
    "Info",
    "Kernel",
    "conditional",
    "enumeration",
    "gibbs",
    "hmc",
    "independence",
    "integer_walk",
    "mala",
    "matrix_metropolis",
    "metropolis_hastings",
    "random_walk",
]
