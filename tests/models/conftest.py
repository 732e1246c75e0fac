import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

import jbayes as jb


@pytest.fixture
def same_density():
    """Assert that the target of a NumPyro model has NumPyro's log density at ``values``, and return the target."""

    def check(model, values, *args, **kwargs):
        target = jb.from_numpyro(model, *args, **kwargs)
        with jax.enable_x64(True):
            # NumPyro indexes with tracers, which a NumPy array does not take.
            given = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
            expected = float(jax.jit(lambda values: log_density(model, *given, values)[0])(values))
        assert np.isfinite(expected)
        assert set(target.latent) == set(values)
        assert target.log_density(values) == pytest.approx(expected, rel=1e-12)
        return target

    return check
