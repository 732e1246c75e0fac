"""Running many chains on a target, and the draws that come back."""

from jbayes.sampling._checkpoint import Checkpoint
from jbayes.sampling._draws import Draws, Sequel, naming
from jbayes.sampling._identity import digest
from jbayes.sampling._programs import Lengths, warm_up
from jbayes.sampling._run import run_chains
from jbayes.sampling._sample import sample, sample_quietly
from jbayes.sampling._saved import SAVED_TYPES
from jbayes.sampling._settings import Settings
from jbayes.sampling._starts import default_starts
from jbayes.sampling._verdict import angles, diverged, free_entries

__all__ = ["Draws", "sample"]
