"""What jbayes needs of a NumPyro distribution: its density, draws, support and masks."""

from jbayes.models.distributions._censoring import Limits
from jbayes.models.distributions._conditionals import (
    completed,
    grown_axis,
    is_sequence,
    leading,
    lengthened,
    stepwise_log_prob,
)
from jbayes.models.distributions._densities import (
    Weighted,
    base_support,
    bijection,
    cast,
    constrain,
    core,
    draw,
    feasible_value,
    fill_hidden,
    flat,
    in_support,
    is_censored,
    is_circle,
    is_circular,
    is_improper,
    is_masked,
    is_scaled,
    is_switched_off,
    is_users,
    kept_entries,
    log_prob,
    map_parameters,
    parameters,
    repeats,
    require_shape,
    unconstrained_size,
    unscaled,
    unwrap,
)
from jbayes.models.distributions._parts import UnseenGivenSeen, seen_part, some_events, whole_of
from jbayes.models.distributions._pseudo_priors import (
    MASKED,
    Kind,
    PseudoPrior,
    draw_standard,
    flat_key,
    has_flat_entries,
    has_standard,
    hidden_events,
    is_finite,
    is_normalised,
    masked_latents,
    own_log_prob,
    pseudo_prior,
    standard_log_prob,
)
from jbayes.models.distributions._stacking import Steps, stack

__all__: list[str] = []
