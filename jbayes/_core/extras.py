"""Packages that only some parts need."""

from __future__ import annotations

import importlib
from typing import Any

from jbayes.errors import MissingExtraError


def optional(module: str, extra: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(f'{user} needs {package}. Install jbayes with its extra "{extra}".') from error
