"""What torch's hooks, profiler and distributed checkpoints expect of an optimizer."""

import sys
from collections.abc import Callable
from functools import wraps
from traceback import walk_stack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradstep.compat.compile import frame_compiler, untraced
from gradstep.compat.internals import find

StateDict = dict[str, Any]

# If torch hides one of these, we take it that someone always watches.
_global_pre_hooks = find(".optim.optimizer:_global_optimizer_pre_hooks", [None] * 99)
_global_post_hooks = find(".optim.optimizer:_global_optimizer_post_hooks", [None])
_profiler_enabled = find(".autograd:_profiler_enabled", lambda: True)
_hooks_for_torch: list[Any] = []


def register_hook_for_torch(hook: Callable[..., None]) -> None:
    """A global step pre-hook that our own optimizers need not run."""
    _hooks_for_torch.append(register_optimizer_step_pre_hook(hook))


def has_pre_hooks(optimizer: Any) -> bool:
    is_hooked = optimizer._optimizer_step_pre_hooks
    return bool(is_hooked) or len(_global_pre_hooks) > len(_hooks_for_torch)


def step_method(step: Callable[..., Any]) -> Callable[..., Any]:
    """Goes through torch's wrapper only if someone watches: it costs as much as a small step."""
    watched = untraced(torch.optim.Optimizer.profile_hook_step(step))

    @wraps(step)
    def call(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or frame_compiler() is not None
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or len(_global_pre_hooks) > len(_hooks_for_torch)
            or _global_post_hooks
            or _profiler_enabled()
        ):
            return watched(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    call.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it once more
    return call


def take_over_unscaling(optimizer: Any) -> None:
    """A `GradScaler` then calls every step, and leaves its scale in `optimizer.grad_scale`."""
    optimizer._step_supports_amp_scaling = True


def is_probe(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is the step that `torch.distributed.checkpoint` takes to make state appear.

    It sets each rate to 0 and each gradient to zeros. Counting that would shift bias corrections
    and schedules by one. A true step may look the same, so only the caller tells them apart.
    """
    for group in optimizer.param_groups:
        if callable(group["lr"]) or group["lr"] != 0:
            return False
    callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return "torch.distributed.checkpoint.state_dict" in callers


def write_through(cls: type) -> None:
    """Lightning's wrappers inherit our methods, but pass only reads on to the optimizer they hold.

    What a method assigned would stay on the wrapper, where the next step does not see it.
    """

    def assign(self: Any, name: str, value: Any) -> None:
        held = vars(self).get("_optimizer")
        # A scheduler patches `step`, and each of the two has its own.
        passes = held is not None and name != "step" and name in vars(held)
        object.__setattr__(held if passes else self, name, value)

    if hasattr(cls, "__getattr__") and cls.__setattr__ is object.__setattr__:  # type: ignore[comparison-overlap]
        cls.__setattr__ = assign  # type: ignore[assignment]


def save_with_hooks(optimizer: Any, save: Callable[[], StateDict]) -> StateDict:
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    saved = save()
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        saved = after(optimizer, saved) or saved
    return saved


def load_with_hooks(optimizer: Any, load: Callable[[StateDict], None], saved: Any) -> None:
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = dict(saved)
        saved = before(optimizer, saved) or saved
    load(saved)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


def without_attachments(attributes: dict[str, Any]) -> dict[str, Any]:
    """Hooks, and the `step` that a scheduler patches in, are bound to the original of a copy."""
    return {
        name: value
        for name, value in attributes.items()
        if name != "step" and not (name.startswith("_optimizer_") and name.endswith("_hooks"))
    }
