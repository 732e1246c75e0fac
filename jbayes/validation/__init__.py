"""Checks of draws against an independent sampler."""

from jbayes.validation._crosscheck import Crosscheck, crosscheck

__all__ = ["Crosscheck", "crosscheck"]
