"""Structure analysis: from a target to the fastest sweep that can be proved correct."""

from jbayes.planner._chains import Paths, draw_paths
from jbayes.planner._concavity import is_log_concave
from jbayes.planner._discrete import Labels, discrete_block
from jbayes.planner._equations import Vector
from jbayes.planner._factors import Layout
from jbayes.planner._gaussian import Gaussian, System, layouts, prove_jointly_gaussian, require_affordable
from jbayes.planner._graph import Graph, graph_of
from jbayes.planner._guard import failures
from jbayes.planner._matrices import Matrices, has_matrix_prior, matrix_block
from jbayes.planner._mixtures import MIXTURES
from jbayes.planner._nodes import Point
from jbayes.planner._picks import EVERYWHERE
from jbayes.planner._plan import Plan, is_linear, kernels_for, plan, require_latent, require_target
from jbayes.planner._potentials import FEW_STATES, usable
from jbayes.planner._proportions import Proportions, has_proportion_prior, proportion_block
from jbayes.planner._ready import ready
from jbayes.planner._scales import Scales, is_positive, scale_block
from jbayes.planner._shares import FromShares, Statistics
from jbayes.planner._shortcut import KINKED, is_exact
from jbayes.planner._update import Block, Unproved, Update

__all__ = ["Plan", "plan"]
