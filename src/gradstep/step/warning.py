"""Warnings that point at the user's own line, however deep in the library they arise."""

import warnings
from inspect import currentframe
from traceback import walk_stack


def warn_at_users_line(message: str) -> None:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    inside = "gradstep.", "contextlib", "torch."
    level = next((i for i, name in enumerate(list(modules), 1) if not name.startswith(inside)), 1)
    warnings.warn(message, stacklevel=level)
