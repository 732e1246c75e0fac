"""The Student-t proposal of independence samplers and of importance sampling."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from jbayes._core.precision import array_module
from jbayes._core.records import record, static

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class StudentTMixture:
    """A defensive mixture (Hesterberg, 1995) in whitened coordinates, whose heavy part keeps the weights bounded.

    A share ``weight`` is a Student-t of this ``width``, with an even number ``dof`` of degrees of freedom. The core
    has width 1, and is normal or a Student-t too. The caller shifts and scales the points. It computes in NumPy unless
    it is traced.
    """

    weight: Any
    dof: int = static(default=4)
    width: float = static(default=1.0)
    normal_core: bool = static(default=True)

    @property
    def num_uniforms(self) -> int:
        """How many uniform numbers one draw takes."""
        return 1 + self.dof // 2

    def draw(self, noise: Float[Any, "size draw"], uniforms: Any) -> Float[Any, "size draw"]:
        """Points from standard normal ``noise`` and ``num_uniforms`` rows, of which the first picks the part."""
        xp, (part, *factors) = array_module(), uniforms
        # χ² with 2k degrees of freedom is -2 log of the product of k uniforms.
        root = xp.sqrt(-2 / self.dof * xp.log(math.prod(factors)))
        divisor = xp.where(part < self.weight, root / self.width, 1 if self.normal_core else root)
        # XLA stores a quotient of two arrays, whereas it would run the generator again for each use of a product.
        return noise / (divisor + 0 * noise)

    def log_parts(self, square: Any, size: int) -> tuple[Array, Array]:
        """log(weight · density) of the core and of the heavy part, at points of ``size`` with this squared norm."""
        xp = array_module()
        core = -(square + size * math.log(math.tau)) / 2 if self.normal_core else self._log_student(square, size, 1)
        return xp.log1p(-self.weight) + core, xp.log(self.weight) + self._log_student(square, size, self.width)

    def log_density(self, square: Any, size: int) -> Array:
        """The normalised log density."""
        xp, (core, heavy) = array_module(), self.log_parts(square, size)
        # The core exceeds the heavy part by little more than width^size, so this cannot overflow.
        return heavy + xp.log(1 + xp.exp(core - heavy))

    def _log_student(self, square: Any, size: int, width: float) -> Array:
        power, unit = (self.dof + size) / 2, self.dof * width**2
        constant = math.lgamma(power) - math.lgamma(self.dof / 2) - size / 2 * math.log(math.pi * unit)
        return constant - power * array_module().log(1 + square / unit)
