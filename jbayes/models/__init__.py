"""Builders of log densities."""

from jbayes.models import _evaluate as evaluate
from jbayes.models import _unconstrained as unconstrained
from jbayes.models._batch import Batch, member_of, position_of
from jbayes.models._blanks import blank, is_blank, join, trimmed, without_padding
from jbayes.models._buckets import Bucket, probe
from jbayes.models._distributions import (
    base_support,
    bijection,
    constrain,
    core,
    draw,
    flat,
    kept_entries,
    log_prob,
    unwrap,
)
from jbayes.models._evaluate import inputs_of, joint, observe, run_at, working_bytes
from jbayes.models._from_log_density import from_log_density
from jbayes.models._leaves import without_leaves
from jbayes.models._mask_analysis import with_own_pseudo_priors
from jbayes.models._masks import draw_standard, has_flat_entries, has_standard, own_log_prob, standard_log_prob
from jbayes.models._model import Model
from jbayes.models._numpyro import HANDLER_STACK, from_numpyro
from jbayes.models._padding import by_size
from jbayes.models._parameters import parameters
from jbayes.models._program import Internal, Values, Visitor, arguments, suggest
from jbayes.models._starts import USUAL_COUNT, central_starts, dispersed_starts
from jbayes.models._target import Target
from jbayes.models._traced import Traced
from jbayes.models._variables import Variable, latent_arrays, leading_shape, repeats

__all__ = ["Batch", "Model", "Target", "flat", "from_log_density", "from_numpyro"]
