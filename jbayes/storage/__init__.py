"""Saving and loading results."""

from jbayes.storage._files import load, save

__all__ = ["load", "save"]
