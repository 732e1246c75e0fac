"""Running many chains on a target, and the draws that come back."""

from jbayes.sampling._draws import Draws
from jbayes.sampling._sample import sample

__all__ = ["Draws", "sample"]
