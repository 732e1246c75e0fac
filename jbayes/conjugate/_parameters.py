"""Checks of a prior's parameters. A positive definite matrix is held as the upper triangular root R of RᵀR."""

from __future__ import annotations

from typing import Any

import numpy as np

from jbayes._core.inputs import as_float, as_positive, is_tracer, label, require, require_finite
from jbayes._core.precision import array_module
from jbayes._linalg import Dense
from jbayes.conjugate._batched import operand
from jbayes.errors import DataError


def positive(**parameters: Any) -> dict[str, Any]:
    return {name: as_positive(name, value) for name, value in parameters.items()}


def as_location(value: Any, *axes: str) -> Any:
    location = as_float("location", value)
    require_finite("location", location)
    return operand("location", location, axes, {}).array


def as_root(name: str, value: Any, size: int) -> Any:
    """The root of a matrix that is given whole, as its diagonal, or as a multiple of the identity."""
    xp, matrix = array_module(), as_float(name, value)
    if matrix.ndim == 0 or matrix.shape == (size,):
        return xp.sqrt(as_positive(name, matrix)) * xp.eye(size, dtype=matrix.dtype)
    matrix = operand(name, matrix, ("d", "d"), {"d": size}).array
    if is_tracer(matrix):
        return Dense.of(matrix).root
    require_finite(name, matrix)
    require(name, matrix, is_symmetric(matrix), "it differs from its mirror image. The matrix must be symmetric.")
    try:
        return np.linalg.cholesky((matrix + matrix.mT) / 2).mT
    except np.linalg.LinAlgError:
        scale = np.sqrt(abs(matrix.diagonal(0, -2, -1))) + np.finfo(matrix.dtype).tiny ** 0.5
        least = np.linalg.eigvalsh(matrix / scale[..., None] / scale[..., None, :])[..., 0]
        where = label(name, tuple(np.argwhere(least == least.min())[0]))
        raise DataError(f"{where} is not positive definite. All its eigenvalues must be above 0.") from None


def is_symmetric(matrix: Any) -> Any:
    """Whether each entry equals its mirror image, as nearly as inverting a matrix in single precision leaves it."""
    scale = abs(matrix.diagonal(0, -2, -1)) ** 0.5
    return abs(matrix - matrix.mT) <= 1e-5 * scale[..., None] * scale[..., None, :]
