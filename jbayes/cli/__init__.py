"""The ``jbayes`` command."""

from jbayes.cli._app import main

__all__ = ["main"]
