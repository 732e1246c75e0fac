"""Checks of draws: against an independent sampler, and against the values that simulated the data."""

from jbayes.validation._calibration import NUM_DRAWS, Calibration, calibrate
from jbayes.validation._crosscheck import Crosscheck, crosscheck, crosscheck_restated

__all__ = ["Calibration", "Crosscheck", "calibrate", "crosscheck"]
