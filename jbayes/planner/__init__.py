"""Structure analysis: from a target to the fastest sweep that can be proved correct."""

from jbayes.planner._plan import Plan, plan

__all__ = ["Plan", "plan"]
