"""Every exception and warning that jbayes raises."""

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "FitWarning",
    "InitializationError",
    "JbayesError",
    "JbayesWarning",
    "MemoryLimitError",
    "MissingExtraError",
    "ModelCheckWarning",
    "ModelError",
    "PrecisionWarning",
    "StorageError",
    "ThinningWarning",
]


class JbayesError(Exception):
    """Base of all errors."""


class DataError(JbayesError, ValueError):
    """Data or an argument cannot be used: not finite, wrongly shaped, or out of range."""


class ModelError(JbayesError, ValueError):
    """A model or kernel is ill-formed, or cannot do what was asked of it."""


class InitializationError(JbayesError, ValueError):
    """A chain has no start with a finite density."""


class MemoryLimitError(JbayesError, MemoryError):
    """The result would not fit in memory, so the work was not started."""


class MissingExtraError(JbayesError, ImportError):
    """An optional package is not installed. The message names the extra that brings it."""


class StorageError(JbayesError, OSError):
    """A saved result or a checkpoint cannot be written, is damaged, or belongs to something else."""


class JbayesWarning(UserWarning):
    """Base of all warnings."""


class ConvergenceWarning(JbayesWarning):
    """Chains, an optimiser or a quadrature did not converge."""


class FitWarning(JbayesWarning):
    """A fit is degenerate, or some problems of a batch could not be solved."""


class ModelCheckWarning(JbayesWarning):
    """The computation is right, but the model may not be: it fails a check, or is used far beyond its data."""


class PrecisionWarning(JbayesWarning):
    """Digits were lost before jbayes saw the numbers, or float32 has too few."""


class ThinningWarning(JbayesWarning):
    """A result would have been too large, so it is of only some of the draws."""
