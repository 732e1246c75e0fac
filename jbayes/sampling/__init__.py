"""Running many chains on a target, and the draws that come back."""

from jbayes.sampling._checkpoint import Checkpoint
from jbayes.sampling._draws import Draws, naming
from jbayes.sampling._identity import digest
from jbayes.sampling._job import ResumeState
from jbayes.sampling._programs import Carry, Lengths, step, warm_up
from jbayes.sampling._sample import sample, sample_quietly, sample_with
from jbayes.sampling._saved import SAVED_TYPES
from jbayes.sampling._settings import Settings, affordable_chains
from jbayes.sampling._starts import default_starts, superchain_of
from jbayes.sampling._verdict import angles, free_entries, too_divergent

__all__ = ["Draws", "sample"]
