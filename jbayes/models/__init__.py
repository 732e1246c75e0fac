"""From what the user wrote to a target, and from a target to its density, its starts and its batches."""

from jbayes.models import _evaluate as evaluate
from jbayes.models import _unconstrained as unconstrained
from jbayes.models._axes import dims_and_coords
from jbayes.models._batches.batch import Batch, member_of, position_of
from jbayes.models._batches.buckets import Bucket, blank, is_blank, join, probe, trimmed, without_padding
from jbayes.models._batches.padding import by_size
from jbayes.models._conditioned import latent_arrays, latent_size, leading_shape
from jbayes.models._evaluate import inputs_of, joint, observe, run_at, working_bytes
from jbayes.models._gaps import gaps_of, without_gaps
from jbayes.models._log_density import from_log_density
from jbayes.models._mask_analysis import with_own_pseudo_priors, without_leaves
from jbayes.models._model import Model
from jbayes.models._numpyro.program import HANDLER_STACK, from_numpyro
from jbayes.models._outline import Variable
from jbayes.models._program import Program, Values, Visitor, arguments, suggest
from jbayes.models._starts import USUAL_COUNT, center_of_starts, central_starts, dispersed_starts, shared_count
from jbayes.models._target import Target
from jbayes.models._traced import Traced, untraced
from jbayes.models.distributions import flat

__all__ = ["Batch", "Model", "Target", "flat", "from_log_density", "from_numpyro"]
