"""Each recipe as the loop sees it: fitted to the settings, the data and the pictures."""

from typing import Any

from gradstep.recipes.tasks.classifier import PrivateTask
from gradstep.recipes.tasks.flows import GlowTask, JointGlowTask
from gradstep.recipes.tasks.gans import ACGANTask, SAGANTask
from gradstep.recipes.tasks.task import Task, open_device

__all__ = ["Task", "for_recipe", "open_device"]

_TASKS: dict[str, type[Task[Any, Any]]] = {
    "acgan": ACGANTask,
    "sagan": SAGANTask,
    "glow": GlowTask,
    "joint-glow": JointGlowTask,
    "private": PrivateTask,
}


def for_recipe(name: str) -> type[Task[Any, Any]]:
    if name not in _TASKS:
        raise ValueError(f"there is no recipe {name!r}, only {', '.join(_TASKS)}")
    return _TASKS[name]
