"""What the results of ``fit`` and ``integrate`` have in common."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import common_batch, map_problems
from jbayes._core import variates
from jbayes._core.inputs import as_count
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import format_table, record, static
from jbayes.basis import Basis, identity
from jbayes.errors import ConvergenceWarning
from jbayes.regression._posterior import Mixture
from jbayes.regression._problem import Problem, input_names, new_design, warn_of
from jbayes.regression._reduce import Reduced
from jbayes.results import CHECKED_ROWS, Evidence, Fingerprint, Prediction, checksum, warn_if_correlated

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float


@record
class LinearResult:
    """What an optimised and an integrated regression have in common. Leading axes are separate problems."""

    coef: Float[Array, "*batch m"]
    intercept: Float[Array, "*batch"]
    alpha: Float[Array, "*batch"]
    beta: Float[Array, "*batch"]
    log_evidence: Float[Array, "*batch"]
    effective_parameters: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    noise_identified: Bool[Array, "*batch"]
    _posterior: Any
    _design: Any = None
    basis: Basis | None = None
    _num_inputs: int = static(default=0)
    _labels: tuple[str, ...] = static(default=())
    _data: Fingerprint | None = None
    _optimized: tuple[str, ...] = static(default=("alpha", "beta"))

    # How the evidence is found, and the warnings of a fit without noise and of one that did not converge.
    _method, _noiseless, _unconverged = "exact", "", ""

    def _finished(self, data: Reduced, optimized: tuple[str, ...]) -> Self:
        """A solver's result, its failures reported, with what it needs in order to predict and to be compared."""
        xp, problem, response, shape = array_module(), data.problem, data.response, np.shape(self.log_evidence)
        if not (tracing() or np.asarray(self.converged).all()):
            failed, identified = np.isnan(self.log_evidence), np.asarray(self.noise_identified)
            causes = "NaN or infinite data, or values too extreme to square" + ", or too few rows" * bool(problem.batch)
            problem.report_failures(failed, causes)
            warn_of(~failed & ~identified, self._noiseless)
            warn_of(~failed & identified & ~np.asarray(self.converged), self._unconverged, ConvergenceWarning)
        count, offset, residual, projection = map(
            xp.asarray, (data.design.weight, response.offset, response.residual, response.projection)
        )
        with np.errstate(all="ignore"):
            squares = residual + xp.einsum("...k,...k", projection, projection) + count * offset**2
            weighted = problem.y if problem.weights is None else problem.weights * problem.y
            numbers = count, checksum(weighted), xp.sqrt(squares)
        fingerprint = Fingerprint(*((xp.broadcast_to(number, shape) for number in numbers) if shape else numbers))
        fields: Any = {"basis": problem.basis, "_num_inputs": problem.num_inputs, "_labels": problem.labels}
        return dataclasses.replace(self, _design=data.design, _data=fingerprint, _optimized=optimized, **fields)

    def _check_residuals(self, problem: Problem) -> None:
        """Only a single fit is checked. For a batch, that would cost as much as fitting it."""
        if tracing() or self.log_evidence.ndim or not self.noise_identified:
            return
        rows = slice(CHECKED_ROWS)
        residuals = problem.y[rows] - np.asarray(problem.design[rows]) @ np.asarray(self.coef) - float(self.intercept)
        if problem.weights is not None:
            residuals = (residuals * np.sqrt(problem.weights[rows]))[problem.weights[rows] > 0]
        warn_if_correlated(residuals, 1 / float(self.beta))

    @property
    def evidence(self) -> Evidence:
        """The evidence with its labels, as ``jb.evidence.compare`` reads it."""
        sound = tracing() or np.all(self.converged | np.isnan(self.log_evidence))
        reasons = () if sound else ("The fit did not converge, or its noise is not identified.",)
        improper = ("intercept",) * self._design.intercept
        labels = self._method, ("coef",), self._optimized, improper, reasons
        return Evidence(self.log_evidence, np.float64(0), self._data, *labels)

    @property
    def _arguments(self) -> dict[str, Any]:
        posterior, design = self._posterior, self._design
        return {"fit": (posterior, np.shape(self.log_evidence)), "design": (design, np.shape(design.weight))}

    def _ask(self, method: str, *options: Any, size: int, **arguments: Any) -> Any:
        """``posterior.method(design, *arguments, *options)`` for each problem, which needs ``size`` bytes."""
        function = getattr(type(self._posterior), method)
        return map_problems(function, *options, item_bytes=size, **self._arguments, **arguments)

    def _keys(self, key: Array) -> dict[str, Any]:
        """The key that all problems share, and each one's index to fold into it."""
        batch = np.shape(self.log_evidence)
        index = np.arange(math.prod(batch), dtype=np.uint32).reshape(batch)
        return {"key": (variates.as_key(key), ()), "index": (index, batch)}

    def _require_memory(self, numbers: int, what: str, batch: tuple[int, ...] = ()) -> int:
        """Refuse a result of this many numbers per problem if it cannot fit; otherwise return its bytes per problem."""
        problems = math.prod(common_batch(fit=np.shape(self.log_evidence), x=batch))
        require_memory(8 * numbers * problems, what, "Ask for less, or work on fewer problems at a time.")
        return 8 * numbers

    @property
    @entry_point
    def covariance(self) -> Float[Array, "*batch m m"]:
        """The posterior mean of (w - coef)(w - coef)ᵀ, with any learned hyperparameters integrated out."""
        return self._ask("covariance", size=4 * self._require_memory(self.coef.shape[-1] ** 2, "The covariance"))

    @entry_point
    def predict(self, x: ArrayLike) -> Prediction:
        """The predictive distribution at each row of ``x``, which is shaped (P,) or (..., P, D)."""
        rows, outside = new_design(x, self.basis, self._num_inputs, self._labels, warns=True)
        size = self._require_memory(2 * rows.shape[-2] * self._posterior.size, "The predictions", rows.shape[:-2])
        arguments = {**self._arguments, "x": (rows, rows.shape[:-2])}
        found = map_problems(Mixture.predict, item_bytes=size + 16 * math.prod(rows.shape[-2:]), **arguments)
        return dataclasses.replace(found, extrapolated=outside)

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> dict[str, Array]:
        """Independent posterior draws, shaped (*batch, draw, ...), of ``coef`` and whatever else is uncertain."""
        num_draws = as_count("num_draws", num_draws, 1)
        size = self._require_memory(num_draws * (self.coef.shape[-1] + 3), "The draws")
        return self._ask("draw", num_draws, size=4 * size, **self._keys(key))

    @entry_point
    def sample_curves(self, key: Array, x: ArrayLike, num_draws: int = 100) -> Float[Array, "*batch draw point"]:
        """Posterior draws of the whole curve at the rows of ``x``, without the noise."""
        rows, _ = new_design(x, self.basis, self._num_inputs, self._labels, warns=True)
        self._require_memory(as_count("num_draws", num_draws, 1) * rows.shape[-2], "The curves", rows.shape[:-2])
        draws = self.sample(key, num_draws)
        curves = draws["coef"] @ array_module().swapaxes(rows, -1, -2)
        return curves + draws["intercept"][..., None] if "intercept" in draws else curves

    def __repr__(self) -> str:
        kind = type(self).__name__
        if not isinstance(self.coef, np.ndarray):
            return f"{kind}(coef={jax.tree.map(jnp.shape, self.coef)})"
        if self.coef.ndim > 1:
            count = f"{np.count_nonzero(self.converged):,} of {self.converged.size:,}"
            return f"{kind}(batch={self.converged.shape}, columns={self.coef.shape[-1]}, converged={count})"
        inputs = input_names(self._labels, self._num_inputs)
        names = (self.basis or identity()).names(inputs) if len(self.coef) else ()
        rows: list[Any] = [("intercept", self.intercept)] if self._design.intercept else []
        scalars = ["alpha", "beta", "effective_parameters", "log_evidence", "converged"][np.ndim(self.alpha) :]
        columns = {"term": names, "mean": self.coef, **({"alpha": self.alpha} if np.ndim(self.alpha) else {})}
        rows = [(*row, "")[: len(columns)] for row in rows]
        tables = (
            format_table(list(columns), [*rows, *zip(*columns.values(), strict=True)]),
            format_table([kind, ""], [(name, getattr(self, name)) for name in scalars]),
        )
        if not self.noise_identified:
            return "\n\n".join([*tables, self._noiseless.format(where="")])
        empty = ["The evidence is highest at alpha = inf: x does not help to predict y."]
        return "\n\n".join([*tables, *empty * bool(np.isinf(self.alpha).all())])
