"""A Gaussian with a sparse precision, as a map from white noise, for all chains at once.

    log q(w) = -wᵀ Q w / 2 + bᵀ w + constant,  where Vᵀ w = 0;    x = T w + t

Q is sparse, and V holds a few dense constraints. Every entry of Q, V, b, T and t is a sum of constants times inputs,
which differ by chain. With Q = L D Lᵀ, and P the projection that removes the columns of D^-½ L⁻¹ V,

    w = L⁻ᵀ D^-½ P (D^-½ L⁻¹ b + noise).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core import elementary
from jbayes._core.ragged import padded, runs
from jbayes._core.records import record
from jbayes._linalg.ordering import Ordering
from jbayes._linalg.tape import ONE, ZERO, Tape, TapeWriter, take

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Entries(NamedTuple):
    """A sparse matrix, to whose entry (row, column) each of these adds constant · input."""

    rows: np.ndarray
    columns: np.ndarray
    constants: np.ndarray
    inputs: np.ndarray


class Factor(NamedTuple):
    """The entries of -L and T; D^-½; the mean in white coordinates; the unit vectors that P removes; and
    log |∂w/∂noise| on the constraints. ``error`` is about how many sds rounding may have moved a draw.
    """

    entries: Float[Array, "entry chain"]
    sds: Float[Array, "size chain"]
    mean: Float[Array, "size chain"]
    normals: tuple[Array, ...]
    log_volume: Float[Array, " chain"]
    error: Float[Array, " chain"]


def projected(normals: Sequence[Array], vector: Float[Array, "size chain"]) -> Float[Array, "size chain"]:
    for normal in normals:
        vector = vector - jnp.sum(normal * vector, axis=0) * normal
    return vector


@record
class Sparse:
    """Tapes, each with the slots of its results: the factorisation, the map, its transpose, and any inverse."""

    constants: Any
    factoring: Tape
    entries: Any
    pivots: Any
    diagonal: Any
    sides: Any
    backward: Tape
    values: Any
    forward: Tape
    forces: Any
    inverse: tuple[Tape, Any] | None

    @classmethod
    def of(
        cls,
        ordering: Ordering,
        num_inputs: int,
        lower: Entries,
        sides: Entries,
        mapping: Entries,
        invertible: bool = False,
    ) -> Sparse:
        """``lower`` is Q's triangle, ``sides`` has b and then V's columns as rows, and ``mapping`` is T with t last.

        The unknowns are numbered by their places in the ordering. If it is to be ``invertible``, T must only put them
        back in their own order, and there must be no constraint.
        """
        size, count = len(ordering.order), int(mapping.rows.max()) + 1
        given = Entries(*map(np.concatenate, zip(lower, sides._replace(rows=size + sides.rows), strict=True)))
        constants, kinds = np.unique(np.concatenate([given.constants, mapping.constants]), return_inverse=True)
        writer = TapeWriter(num_inputs + len(constants := padded(constants)))
        left, right = writer.inputs[num_inputs + kinds], writer.inputs[np.r_[given.inputs, mapping.inputs]]
        places, owners = np.unique(mapping.rows * (size + 1) + mapping.columns, return_inverse=True)
        mapped = writer.sums(len(places), owners, left[len(given.rows) :], right[len(given.rows) :])
        own = slice(len(given.rows))
        multipliers, pivots, solved = _factoring(
            writer, ordering, given._replace(constants=left[own], inputs=right[own])
        )
        on_it = np.flatnonzero(lower.rows == lower.columns)
        diagonal = writer.sums(size, lower.rows[on_it], left[on_it], right[on_it])

        # Both solves read one array of the multipliers and of T's entries, after its 0 and 1.
        of_lower, of_map = np.split(2 + np.arange(len(multipliers) + len(mapped)), [len(multipliers)])
        outputs, unknowns = np.divmod(places, size + 1)
        backward = TapeWriter(size)
        solution = np.r_[_substitution(backward, backward.inputs, ordering, of_lower, transposed=True), ONE]
        values = backward.sums(count, outputs, of_map, solution[unknowns])
        forward = TapeWriter(count)
        pulled = forward.sums(size + 1, unknowns, of_map, forward.inputs[outputs])
        forces = _substitution(forward, pulled[:-1], ordering, of_lower, transposed=False)
        entries = padded(np.r_[ZERO, ONE, multipliers, mapped])
        tapes = writer.tape(), entries, pivots, diagonal, solved, backward.tape(), values, forward.tape(), forces
        if not invertible:
            return cls(constants, *tapes, None)
        inverse = TapeWriter(size)
        products = inverse.sums(size, ordering.columns, of_lower, inverse.inputs[ordering.order[ordering.rows]])
        return cls(constants, *tapes, (inverse.tape(), np.stack([inverse.inputs[ordering.order], products])))

    def factor(self, inputs: Float[Array, "input chain"]) -> Factor:
        """It holds NaN for a chain whose Q is not positive definite."""
        constants = jnp.broadcast_to(self.constants[:, None], (len(self.constants), inputs.shape[1]))
        memory = self.factoring.run(jnp.concatenate([inputs, constants]))
        sds = jnp.sqrt(-take(memory, self.pivots))
        mean, *columns = sds * take(memory, self.sides)
        normals, log_volume = list[Any](), jnp.sum(elementary.log(sds), axis=0)
        for column in columns:
            length = jnp.linalg.norm(direction := projected(normals, column), axis=0)
            normals.append(direction / length)
            log_volume -= jnp.log(length)
        # A pivot is what cancellation leaves of its entry of Q, and every unknown before it adds to its error.
        cancelled = jnp.max(take(memory, self.diagonal) * sds**2, axis=0)
        error = jnp.finfo(sds.dtype).eps * cancelled * (len(sds) + jnp.max(jnp.abs(mean), axis=0))
        return Factor(take(memory, self.entries), sds, mean, tuple(normals), log_volume, error)

    @property
    def size(self) -> int:
        """That of the noise."""
        return len(self.pivots)

    def blank_factor(self) -> Factor:
        """One chain's, full of NaN."""
        entries, vector, number = (jnp.full(shape, jnp.nan) for shape in (len(self.entries), len(self.pivots), ()))
        return Factor(entries, vector, vector, (vector,) * (len(self.sides) - 1), number, number)

    def sample(self, factor: Factor, noise: Float[Array, "size chain"]) -> Float[Array, "value chain"]:
        """x, which is a draw if the noise is standard normal."""
        scaled = factor.sds * projected(factor.normals, factor.mean + noise)
        return take(self.backward.run(scaled, factor.entries), self.values)

    def whiten(self, factor: Factor, values: Float[Array, "size chain"]) -> Float[Array, "size chain"]:
        """The noise from which :meth:`sample` gives these values."""
        assert self.inverse is not None
        own, others = take(self.inverse[0].run(values, factor.entries), self.inverse[1])
        return (own - others) / factor.sds - factor.mean

    def whiten_gradient(self, factor: Factor, gradient: Float[Array, "value chain"]) -> Float[Array, "size chain"]:
        """A gradient in x as a gradient in the noise."""
        return projected(factor.normals, factor.sds * take(self.forward.run(gradient, factor.entries), self.forces))


def _factoring(writer: TapeWriter, ordering: Ordering, given: Entries) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Write Uᵢⱼ = Qᵢⱼ + Σₖ Uᵢₖ Nⱼₖ and Nᵢⱼ = -Uᵢⱼ / Uⱼⱼ, round by round. ``given`` holds slots in place of numbers.

    The sides are further rows of Q, and so come out solved. It returns the slots of N, of -1 / D and of those.
    """
    size = len(ordering.order)
    height, own = max(int(given.rows.max()), size) + 1, np.arange(size)
    of_lower, of_diagonal = ordering.columns * height + ordering.rows, own * height + own
    of_sides = own * height + np.arange(size, height)[:, None]
    keys = np.sort(np.concatenate([of_lower, of_diagonal, of_sides.ravel()]))
    columns, rows = np.divmod(keys, height)
    starts = np.searchsorted(columns, np.arange(size + 1))

    # An entry (j, k) of N meets each entry (i, k) at or below it.
    below = np.flatnonzero((rows > columns) & (rows < size))
    first, second = runs(below, starts[columns[below] + 1] - below)
    second = below[second]
    targets = np.searchsorted(keys, rows[second] * height + rows[first])
    by_target = np.argsort(targets, kind="stable")
    targets, first, second = targets[by_target], first[by_target], second[by_target]
    places = np.searchsorted(keys, given.columns * height + given.rows)
    by_place = np.argsort(places, kind="stable")
    places, constants, inputs = places[by_place], given.constants[by_place], given.inputs[by_place]

    updated, multipliers = np.zeros((2, len(keys)), int)
    for low, high in itertools.pairwise(starts[ordering.rounds]):
        added, met, scaled = (slice(*np.searchsorted(array, [low, high])) for array in (places, targets, below))
        left = np.concatenate([constants[added], updated[first[met]]])
        right = np.concatenate([inputs[added], multipliers[second[met]]])
        owners, pivot = np.concatenate([places[added], targets[met]]) - low, rows[low:high] == columns[low:high]
        updated[low:high] = writer.sums(high - low, owners, left, right, inverted=pivot)
        entries = below[scaled]
        multipliers[entries] = writer.sums(
            len(entries), np.arange(len(entries)), updated[entries], updated[starts[columns[entries]]]
        )
    found = (np.searchsorted(keys, wanted) for wanted in (of_lower, of_diagonal, of_sides))
    return multipliers[next(found)], updated[next(found)], updated[next(found)]


def _substitution(
    writer: TapeWriter, given: np.ndarray, ordering: Ordering, entries: np.ndarray, transposed: bool
) -> np.ndarray:
    """Write the solution of L s = given, or of Lᵀ s = given, and return its slots."""
    targets, sources = (ordering.columns, ordering.rows) if transposed else (ordering.rows, ordering.columns)
    order = np.argsort(targets, kind="stable")
    targets, sources, entries, slots = targets[order], sources[order], entries[order], given.copy()
    rounds = list(itertools.pairwise(ordering.rounds))
    for low, high in reversed(rounds) if transposed else rounds:
        met = slice(*np.searchsorted(targets, [low, high]))
        changed, owners = np.unique(targets[met], return_inverse=True)
        left = np.concatenate([np.full(len(changed), ONE), entries[met]])
        right = slots[np.concatenate([changed, sources[met]])]
        slots[changed] = writer.sums(len(changed), np.concatenate([np.arange(len(changed)), owners]), left, right)
    return slots
