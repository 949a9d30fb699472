"""What torch's hooks, profiler, compiler and checkpointing expect of an optimizer."""

import sys
from collections.abc import Callable
from functools import wraps
from traceback import walk_stack
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

P = ParamSpec("P")
R = TypeVar("R")
StateDict = dict[str, Any]

_profiler_enabled = torch.autograd._profiler_enabled  # type: ignore[attr-defined]
# Set inside a compiled function, also in the frames that it runs as they are. Their callees would
# be compiled, although `is_dynamo_compiling` says no.
_frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps `torch.compile` out, without importing it into a program that does not use it."""
    disabled = torch._compile._disable_dynamo(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        compiled = is_dynamo_compiling() or _frame_compiler() is not None
        return (disabled if compiled else function)(*args, **kwargs)

    return call


def step_method(step: Callable[..., Any]) -> Callable[..., Any]:
    """Goes through torch's wrapper only if someone watches: it costs as much as a small step."""
    watched = untraced(torch.optim.Optimizer.profile_hook_step(step))

    @wraps(step)
    def call(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or _frame_compiler() is not None
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or _profiler_enabled()
        ):
            return watched(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    call.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it once more
    return call


def is_intercepted(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> bool:
    """Whether a hook or a subclass runs its own code before `step`."""
    hooks = optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks
    return bool(hooks) or type(optimizer).step is not step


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
