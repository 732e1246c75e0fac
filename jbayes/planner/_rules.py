"""Which update each variable gets."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpyro.distributions as dist
from numpyro.distributions import constraints

from jbayes.mcmc import independence
from jbayes.planner._analysis.graph import Graph
from jbayes.planner._updates.base import Block, Unproved
from jbayes.planner._updates.collapsed import Collapsed, Hyperparameters, can_collapse
from jbayes.planner._updates.dirichlet import has_proportion_prior, proportion_block
from jbayes.planner._updates.enumeration import discrete_block
from jbayes.planner._updates.gaussian import Gaussian, System, layouts, prove_jointly_gaussian
from jbayes.planner._updates.scales import Scales, is_positive, scale_block
from jbayes.planner._updates.wishart import has_matrix_prior, matrix_block

# Independence proposals serve up to this many collapsed numbers, and up to this many in a whole posterior.
_MOST_COLLAPSED, _MODEST = 8, 40
# A conjugate scale mixes well by plain Gibbs over up to this many weights, with at least this many rows for each.
_FEW_WEIGHTS, _ROWS_PER_WEIGHT = 25, 4
# Real-valued variables join a general block that has this many times their dimensions.
_OUTNUMBERED = 20


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    """The derived blocks, the variables that are left for a general kernel, and why each of those is.

    They are ``linear`` if every variable is in one jointly Gaussian set, or has a derived update beside it.
    """

    blocks: tuple[Block, ...]
    left: tuple[str, ...]
    misses: dict[str, str]
    linear: bool


@functools.lru_cache(maxsize=256)
def assign(graph: Graph, names: tuple[str, ...]) -> Assignment:
    """Updates for these variables. Any other latent ones are held fixed."""
    discrete = [name for name in names if graph.variables[name].discrete]
    search = _Search(graph, [name for name in names if name not in discrete])
    gaussian_sets = sum(iter(search.add_gaussian, False))
    for name in list(search.free):
        if block := search.single(name):
            search.add(block)
    linear = gaussian_sets <= 1 and not (search.free or discrete or search.nonlinear)
    if set(names) == set(graph.latent) and not discrete and search.is_better_whole():
        for name in set(names) - set(search.free):
            search.misses[name] = f"{name} could be drawn apart, but moves faster together with the rest"
        search.blocks, search.free = [], list(names)
    # Labels come last, so that in the first sweep their parameters are drawn from labels that favour no mode.
    blocks = (*search.blocks, *(discrete_block(graph, name) for name in discrete))
    misses = {name: search.misses[name] for name in search.free if name in search.misses}
    return Assignment(blocks, tuple(search.free), misses, linear)


class _Search:
    def __init__(self, graph: Graph, free: list[str]) -> None:
        self.graph, self.free = graph, free
        self.blocks: list[Block] = []
        self.systems: list[System] = []
        self.misses: dict[str, str] = {}
        # Whether a collapsed variable is more than a scale.
        self.nonlinear = False

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        self.free = [name for name in self.free if name not in block.names]

    def size(self, names: Sequence[str]) -> int:
        return sum(self.graph.variables[name].unconstrained_size or 0 for name in names)

    def _proves(self, name: str, proof: Callable[[], object]) -> bool:
        try:
            proof()
        except Unproved as error:
            self.misses.setdefault(name, str(error))
            return False
        return True

    def _is_gaussian(self, name: str, others: Sequence[str] = ()) -> bool:
        def proof() -> None:
            prove_jointly_gaussian(self.graph, [*others, name])
            layouts(self.graph, [*others, name])

        return self.graph.variables[name].support is constraints.real and self._proves(name, proof)

    def add_gaussian(self) -> bool:
        """Add the blocks of one jointly Gaussian set, grown from its largest variable."""
        chosen: list[str] = []
        for name in sorted(self.free, key=lambda name: -self.size([name])):
            if self._is_gaussian(name, chosen):
                chosen.append(name)
        if not chosen:
            return False
        systems = [System(self.graph, layout) for layout in layouts(self.graph, [n for n in self.free if n in chosen])]
        self.systems += systems
        self.free = [name for name in self.free if name not in chosen]
        collapsed = self._to_collapse(systems)
        for system in systems:
            self.add(_gaussian_block(self.graph, system, collapsed[system]))
        return True

    def _to_collapse(self, systems: list[System]) -> dict[System, list[str]]:
        """The variables that a Gibbs step would move slowly, each with the system whose unknowns hold it back."""
        found: dict[System, list[str]] = collections.defaultdict(list)
        singles = {name: self.single(name) for name in self.free}
        for name in sorted(self.free, key=lambda name: (singles[name] is not None, self.size([name]))):
            system = max(systems, key=lambda system: _hold(system, name))
            touches = any(name in factor.term.parents for factor in system.factors)
            fits = self.size([*found[system], name]) <= _MOST_COLLAPSED
            if (
                touches
                and fits
                and can_collapse(self.graph, system, name)
                and self._is_held(system, name, singles[name])
            ):
                found[system].append(name)
                self.nonlinear |= singles[name] is None
        return found

    def _is_held(self, system: System, name: str, single: Block | None) -> bool:
        if single is None:
            return self.size([name]) <= 2 or not self._is_gaussian(name)
        if not isinstance(single.kernel, Scales) or self.size([name]) > 2:
            return False
        layout = system.layout
        priors = [f.term.name for f in system.factors if name in f.term.parents and f.term.name in layout.names]
        rows = sum(f.residual.size for f in system.factors if f.term.name not in layout.sizes)
        if len(single.names) > 1 or rows < _ROWS_PER_WEIGHT * self.size(layout.names):
            return True
        conjugate = self.graph.terms[name].kind in (dist.Gamma, dist.InverseGamma) and single.kernel.prior is None
        dense = not any(prior in layout.grouped for prior in priors)
        return bool(priors) and not (conjugate and dense and self.size(priors) <= _FEW_WEIGHTS)

    def single(self, name: str) -> Block | None:
        """The derived update of one variable on its own, if it has any."""
        prior, support = self.graph.terms[name], self.graph.variables[name].support
        factors = [factor for system in self.systems for factor in system.factors]
        gaussian = [other for system in self.systems for other in system.layout.names]
        rules: list[tuple[bool, Callable[[Graph, str], Block]]] = [
            (has_proportion_prior(prior), proportion_block),
            (has_matrix_prior(prior), matrix_block),
            (
                support is constraints.real or is_positive(support),
                functools.partial(scale_block, factors=factors, movable=gaussian),
            ),
        ]
        for applies, rule in rules:
            try:
                if applies:
                    return rule(self.graph, name)
            except Unproved as error:
                self.misses.setdefault(name, str(error))
        return None

    def is_better_whole(self) -> bool:
        """Whether one general kernel for the posterior beats a sweep in which it has most of the work anyway.

        It does for a small posterior, and for a few locations beside a large block, which can usually make up for them
        and so pins them. It does not where the sweep draws the scale of latent variables, which would make a funnel.
        """
        graph, left, whole = self.graph, self.size(self.free), self.size(self.graph.latent)
        scales = (block.names[0] for block in self.blocks if isinstance(block.kernel, Scales))
        funnel = any(term.name in graph.latent for name in scales for term in graph.children(name))
        collapses = any(isinstance(block.kernel, Collapsed) for block in self.blocks)
        locations = all(graph.variables[n].support is constraints.real for block in self.blocks for n in block.names)
        outnumbered = locations and left >= _OUTNUMBERED * (whole - left)
        return (whole <= min(_MODEST, 2 * left) or outnumbered) and not funnel and not collapses


def _hold(system: System, name: str) -> int:
    """How many of a system's group effects a variable scales, in their prior or in their coefficients."""
    return sum(
        (effect == factor.term.name and name in factor.term.parents)
        or any(name in node.depends for node, _ in form.scales or ())
        for factor in system.factors
        for effect, form in factor.forms.items()
        if effect in system.layout.grouped
    )


def _gaussian_block(graph: Graph, system: System, collapsed: Sequence[str]) -> Block:
    layout, kernel = system.layout, Gaussian(system)
    reasons = [f"{', '.join(layout.names)} {'is' if len(layout.names) == 1 else 'are jointly'} linear-Gaussian"]
    if system.mixtures:
        reasons[0] += f", with {' and '.join(map(str, system.mixtures))} as a scale mixture"
    if layout.grouped:
        reasons.append(f"{', '.join(layout.grouped)} is solved entry by entry")
    if summarized := [factor.term.name for factor in system.factors if factor.summarized]:
        reasons.append(f"{', '.join(summarized)} is summarised once")
    if not collapsed:
        return Block(layout.names, kernel, "exact Gaussian draw", "; ".join(reasons))
    names = [name for name in graph.latent if name in collapsed]
    update = f"Metropolis on {', '.join(names)} with the rest integrated out, then an exact Gaussian draw"
    joint = Collapsed(kernel, Hyperparameters(graph, system, names), independence())
    return Block((*names, *layout.names), joint, update, "; ".join(reasons))
