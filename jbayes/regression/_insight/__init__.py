"""Understanding a fit: its kernel, its Occam factor, its left-out rows, its updates, and bias against variance."""

from jbayes.regression._insight._bias_variance import bias_variance, bootstrap_bias_variance
from jbayes.regression._insight._kernel import equivalent_kernel, smoother_matrix
from jbayes.regression._insight._leave_one_out import leave_one_out
from jbayes.regression._insight._occam import evidence_parts
from jbayes.regression._insight._seen import Seen
from jbayes.regression._insight._stream import Stream, stream
