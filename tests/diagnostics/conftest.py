import numpy as np
import pytest
import scipy.signal


@pytest.fixture(scope="session")
def ar1():
    """Stationary standard normal chains with lag-1 correlation ``rho``, whose ESS is size · (1 - rho) / (1 + rho)."""

    def make(seed, shape, rho=0.0):
        noise = np.random.default_rng(seed).normal(size=shape)
        noise[:, 1:] *= np.sqrt(1 - rho**2)
        return scipy.signal.lfilter([1], [1, -rho], noise, axis=1)

    return make


@pytest.fixture(scope="session")
def metropolis():
    """Random-walk Metropolis chains that start from exact draws of a SciPy distribution."""

    def make(seed, chains, draws, distribution, step):
        rng = np.random.default_rng(seed)
        x = np.empty((chains, draws))
        now = distribution.rvs(chains, random_state=rng)
        density = distribution.logpdf(now)
        for draw in range(draws):
            new = now + step * rng.normal(size=chains)
            new_density = distribution.logpdf(new)
            accept = np.log(rng.random(chains)) < new_density - density
            x[:, draw] = now = np.where(accept, new, now)
            density = np.where(accept, new_density, density)
        return x

    return make
