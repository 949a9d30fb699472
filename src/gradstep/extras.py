"""Packages that only some features need."""

from functools import cache
from importlib import import_module
from typing import Any


@cache
def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which comes with gradstep's {extra} extra: "
            f'run pip install ".[{extra}]" in a clone of gradstep'
        ) from error
