"""Builders of log densities."""

from jbayes.models._batch import Batch
from jbayes.models._distributions import flat
from jbayes.models._from_log_density import from_log_density
from jbayes.models._model import Model
from jbayes.models._numpyro import from_numpyro
from jbayes.models._target import Target

__all__ = ["Batch", "Model", "Target", "flat", "from_log_density", "from_numpyro"]
