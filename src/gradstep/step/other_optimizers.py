"""torch's optimizers beside ours, which expect their gradients in `.grad`."""

import gc
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from gradstep.compat.heap import live_objects
from gradstep.compat.optimizer_hooks import register_hook_for_torch
from gradstep.step.backward import any_tensor, grad_of
from gradstep.step.players import Registry
from gradstep.step.suspension import suspension
from gradstep.step.window import open_windows

_known = WeakSet[torch.optim.Optimizer]()


class Withheld:
    """The parameters that a loss reached, but that are not its optimizer's."""

    def __init__(self) -> None:
        self.leaves: list[Tensor] = []

    def note(self, leaves: list[Tensor]) -> None:
        self.leaves = [x for x in leaves if isinstance(x, torch.nn.Parameter)]
        _withholders.add(self)
        watch_steps()

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, ()


_withholders = Registry[Withheld]()


def first_held_once(parameters: Iterable[Tensor]) -> Tensor | None:
    """The first of our parameters that no other live optimizer holds."""
    parameters = list(parameters)
    if _first_held_once(parameters) is not None:
        gc.collect()  # an optimizer that was dropped may linger in a cycle
        _known.update(live_objects(torch.optim.Optimizer))
        return _first_held_once(parameters)
    return None


def _first_held_once(parameters: list[Tensor]) -> Tensor | None:
    # The wrappers of Accelerate and Lightning share their optimizer's groups.
    groups = {id(g): g for each in _known for g in getattr(each, "param_groups", ())}
    holders = [set(map(id, group["params"])) for group in groups.values()]
    return next((p for p in parameters if sum(id(p) in each for each in holders) < 2), None)


@cache
def watch_steps() -> None:
    register_hook_for_torch(_before_step)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or "gradstep" in (first := optimizer.param_groups[0]):
        return
    if not open_windows.members and any_tensor(map(grad_of, first["params"])):
        return  # the usual case, at once
    if suspension.active or any(map(callable, (*args[1:], *kwargs.values()))):
        return  # a closure has yet to run
    theirs = [p for group in optimizer.param_groups for p in group["params"]]
    name = type(optimizer).__name__
    for window in open_windows.others():
        shown = {id(x) for x in window.shown if x is not None}
        if not window.parameters.ids.isdisjoint(map(id, theirs)) and not shown.isdisjoint(
            map(id, map(grad_of, theirs))
        ):
            raise RuntimeError(
                f"this {name} would step on a gradient that opt.backward has accumulated for a "
                "gradstep optimizer. Take that optimizer's step before this one's backward pass."
            )
    if not any_tensor(map(grad_of, theirs)):
        withheld = {id(leaf) for each in _withholders.others() for leaf in each.leaves}
        if not withheld.isdisjoint(map(id, theirs)):
            raise RuntimeError(
                f"this {name} has no gradient to step on, because opt.backward and opt.minimize "
                "differentiate only for their own optimizer. To train both from one loss, call "
                "loss.backward() and then each optimizer's step."
            )
