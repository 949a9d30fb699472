"""The calls into autograd, under a loss scale."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter, is_lazy

from gradstep.kernels.element import upcast, working_dtype
from gradstep.step.parameters import Parameters

_requires_grad = attrgetter("requires_grad")


def evaluate(loss: Any) -> Any:
    """The loss that `minimize` was given, or that its function returns."""
    if callable(loss):
        with torch.enable_grad():
            return loss()
    return loss


def only_loss(loss: Any) -> Any:
    """Without towers, a list of losses has one."""
    if not isinstance(loss, list | tuple):
        return loss
    if len(loss) != 1:
        raise ValueError(f"got a list of {len(loss)} losses for one model: add them up")
    return loss[0]


def check_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss must be a tensor, not a {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"the loss must be a scalar, but it has shape {tuple(loss.shape)}: take its mean"
        )
    return loss


def scaled(x: Tensor, scale: float | None) -> Tensor:
    """Widens first, so that the scale is never a half-precision number itself."""
    if scale is None:
        return x
    with torch.enable_grad():
        return upcast(x) * scale


def differentiate(
    loss: Tensor, parameters: list[Tensor], retain_graph: bool, roster: Parameters
) -> list[Tensor | None]:
    """The gradient of each parameter, or None where it is frozen or not reached."""
    trainable = list(map(_requires_grad, parameters))
    if any(map(issubclass, set(map(type, parameters)), repeat(UninitializedParameter))):
        trainable = [p.requires_grad and not is_lazy(p) for p in parameters]
    found: Sequence[Tensor | None] = ()
    if loss.requires_grad and any(trainable):
        inputs = tuple(compress(parameters, trainable))
        found = torch.autograd.grad(loss, inputs, retain_graph=retain_graph, allow_unused=True)
    if all(gradient is None for gradient in found):
        refuse_unreached(roster)
    if len(found) == len(trainable):
        return list(found)
    remaining = iter(found)
    return [next(remaining) if wanted else None for wanted in trainable]


def refuse_unreached(roster: Parameters) -> NoReturn:
    roster.check_still_in_model()
    cause = "was it detached, or computed under no_grad or from another model?"
    if not any(map(_requires_grad, roster.parameters)):
        cause = "all of them are frozen"
    raise ValueError(f"the loss reaches none of this optimizer's parameters: {cause}")


def of_inputs(outputs: list[Tensor], inputs: Any, scale: float | None) -> tuple[Tensor, ...]:
    """The gradients of the sum of `outputs`, with a graph of their own."""
    with torch.enable_grad():
        sums = [scaled(x.sum(dtype=working_dtype(x.dtype)), scale) for x in outputs]
        found = torch.autograd.grad(sums, inputs, create_graph=True)
        return tuple(upcast(g) / (scale or 1) for g in found)
