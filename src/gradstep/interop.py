"""What torch's hooks, profiler, compiler and checkpointing expect of an optimizer."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gradstep import sharded

P = ParamSpec("P")
R = TypeVar("R")
StateDict = dict[str, Any]

_profiler_enabled = torch.autograd._profiler_enabled  # type: ignore[attr-defined]


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps `torch.compile` out, without importing it into a program that does not use it."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if is_dynamo_compiling() else function)(*args, **kwargs)

    return call


def step_method(step: Callable[..., Any]) -> Callable[..., Any]:
    """Goes through torch's wrapper only if someone is watching: it costs as much as a small step."""
    watched = untraced(torch.optim.Optimizer.profile_hook_step(step))

    @wraps(step)
    def call(self: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if (
            is_dynamo_compiling()
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or _profiler_enabled()
        ):
            return watched(self) if closure is None else watched(self, closure)
        return step(self, closure)

    call.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it once more
    return call


def is_probe(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is the step that `torch.distributed.checkpoint` takes to make state appear.

    It sets each rate to 0 and each gradient to zeros. Counting that would shift bias corrections
    and schedules by one.
    """
    groups = optimizer.param_groups
    for group in groups:
        if callable(group["lr"]) or group["lr"] != 0:
            return False
    default = optimizer.defaults["lr"]
    if not callable(default) and default == 0:
        return False
    gradients = [p.grad for group in groups for p in group["params"] if p.requires_grad]
    if not gradients or any(gradient is None for gradient in gradients):
        return False
    # Sharded ranks must agree, and DTensor's `any` asks them all.
    found = (gradient.any() for gradient in gradients)
    return not any(x.full_tensor() if sharded.is_sharded(x) else x for x in found)


def save_with_hooks(optimizer: Any, save: Callable[[Any], StateDict]) -> StateDict:
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    saved = save(optimizer)
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        saved = after(optimizer, saved) or saved
    return saved


def load_with_hooks(optimizer: Any, load: Callable[[Any, StateDict], None], saved: Any) -> None:
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = dict(saved)
        saved = before(optimizer, saved) or saved
    load(optimizer, saved)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


def without_attachments(attributes: dict[str, Any]) -> dict[str, Any]:
    """Hooks, and the `step` that a scheduler patches in, are bound to the original of a copy."""
    return {
        name: value
        for name, value in attributes.items()
        if name != "step" and not (name.startswith("_optimizer_") and name.endswith("_hooks"))
    }
