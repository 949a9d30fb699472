"""Keeps other optimizers from stepping a private parameter."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradstep.compat.heap import among_living


def keep_others_off(source: Any) -> None:
    """While `source` lives, no optimizer steps its parameters without the same `Privacy`."""
    reference = weakref.ref(source)

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if (name := among_living(lambda: _first_shared(reference(), optimizer))) is not None:
            raise RuntimeError(
                f"{name} is trained privately, and this {type(optimizer).__name__} would step it "
                "without the same gs.Privacy. Give it that object, leave the parameter out, or "
                "delete the private optimizer. To change privacy.clip or privacy.noise, set them."
            )

    weakref.finalize(source, register_optimizer_step_pre_hook(before_step).remove)


def _first_shared(source: Any, optimizer: torch.optim.Optimizer) -> str | None:
    if source is None or getattr(optimizer, "privacy", None) is source.privacy:
        return None
    theirs = {id(p) for group in optimizer.param_groups for p in group["params"]}
    pairs = zip(source.parameters.names, source.parameters.tensors, strict=True)
    return next((name for name, p in pairs if p.requires_grad and id(p) in theirs), None)
