"""Lets a framework's model and checkpoints hold the average, and keeps the live weights aside."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.optim.optimizer import Optimizer
from gradstep.step.averaging import saved_buffers
from gradstep.step.parameters import plain_name

# In an optimizer's saved state, which then loads only once this key has been taken out.
LIVE_WEIGHTS = "live_weights"


@contextmanager
def averaged(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(optimizer.averaged())
        yield


def averaged_tensors(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """What the average may replace. That leaves out the frozen base of an adapter."""
    trained = {
        parameter
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad or optimizer.state.get(parameter)
    }
    trained |= {buffer for layer in model.modules() for _, buffer in saved_buffers(layer)}
    return {name: x.detach() for name, x in _tensors_of(model).items() if x in trained}


def keep_average(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Overwrites the live weights with the average."""
    with averaged(optimizers):
        averages = averaged_tensors(model, optimizers)
    _write(model, averages)


def restore_live_weights(model: nn.Module, optimizer_state: dict[str, Any]) -> None:
    """Moves them from a checkpoint's optimizer state into the model, which holds its average."""
    _write(model, optimizer_state.pop(LIVE_WEIGHTS, {}))


@torch.no_grad()
def _write(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    tensors = _tensors_of(model)
    for name, value in values.items():
        if name not in tensors or tensors[name].shape != value.shape:
            raise ValueError(
                f"the checkpoint has live weights for {name} with shape {tuple(value.shape)}, and "
                "the model has no such tensor. Resume with the model that was saved."
            )
    for name, value in values.items():
        tensors[name].copy_(value)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {plain_name(name): tensor for name, tensor in named}
