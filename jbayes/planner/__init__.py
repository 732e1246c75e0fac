"""Structure analysis: from a target to the fastest sweep that can be proved correct."""

from jbayes.planner._analysis.graph import Graph, graph_of
from jbayes.planner._analysis.indexing import EVERYWHERE
from jbayes.planner._analysis.log_concavity import is_log_concave
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._guard import failures
from jbayes.planner._plan import Plan, is_linear, kernels_for, plan, require_latent, require_target
from jbayes.planner._ready import ready
from jbayes.planner._shortcut import KINKED, is_exact
from jbayes.planner._updates.base import Block, Unproved, Update
from jbayes.planner._updates.dirichlet import Proportions, has_proportion_prior, proportion_block
from jbayes.planner._updates.enumeration import Labels, discrete_block
from jbayes.planner._updates.factors import Layout
from jbayes.planner._updates.forward_backward import Paths, draw_paths
from jbayes.planner._updates.gaussian import Gaussian, System, layouts, prove_jointly_gaussian, require_affordable
from jbayes.planner._updates.natural_parameters import FromShares, Statistics
from jbayes.planner._updates.potentials import FEW_STATES, usable
from jbayes.planner._updates.scale_mixtures import MIXTURES
from jbayes.planner._updates.scales import Scales, is_positive, scale_block
from jbayes.planner._updates.wishart import Matrices, has_matrix_prior, matrix_block

__all__ = ["Plan", "plan"]
