"""The calls into autograd.

A backward pass accumulates into `.grad`, as `loss.backward()` does, so that hooks, reversible
layers, reentrant checkpoints, DDP and FSDP all work. The gradients are then taken out again, and
every `.grad` that is not ours is as it was.
"""

import inspect
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradstep.compat import dtensor
from gradstep.compat.internals import function_of
from gradstep.kernels.element import upcast, working_dtype
from gradstep.step.constant_gradients import scaling_constant_gradients
from gradstep.step.graph import Survey
from gradstep.step.parameters import Parameters, every_player

grad_of, _requires_grad = attrgetter("grad"), attrgetter("requires_grad")


def any_tensor(values: Iterable[Tensor | None]) -> bool:
    return any(map(is_not, values, repeat(None)))


def set_grads(parameters: Iterable[Tensor], values: Iterable[Tensor | None] = repeat(None)) -> None:
    deque(map(setattr, parameters, repeat("grad"), values), maxlen=0)  # with no loop in Python


def restore_grads(parameters: Iterable[Tensor], values: Iterable[Tensor | None]) -> None:
    """Also a float32 `.grad` of a half-precision weight, which torch would refuse to assign."""
    for parameter, value in zip(parameters, values, strict=True):
        if type(value) is Tensor and value.dtype is not (parameter.grad_dtype or value.dtype):
            data, value.data = value.data, parameter.data
            parameter.grad, value.data = value, data
        else:
            parameter.grad = value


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
    """Upcasts first, so that the scale is never a half-precision number itself."""
    if scale is None:
        return x
    with torch.enable_grad():
        return upcast(x) * scale


def differentiate(
    loss: Tensor,
    factor: float | None,
    graph: Survey,
    tensors: Sequence[Tensor],
    ids: frozenset[int],
    retain_graph: bool,
    to_all_leaves: bool = False,
) -> list[Tensor | None]:
    """The gradient of `factor * loss` for each of `tensors`, added to the `.grad` that it has.

    `ids` are those of `tensors`, which are left with no `.grad`.
    """
    inputs, others = None, []
    if not ids.issuperset(map(id, graph.leaves)):
        inputs = [leaf for leaf in graph.leaves if id(leaf) in ids and leaf.requires_grad]
    if graph.custom or to_all_leaves:
        # Autograd would leave out a block that leads to none of `inputs`, and what it hides.
        # torch's reentrant checkpoint refuses `inputs` altogether.
        is_partial = inputs is not None and len(inputs) < sum(map(_requires_grad, tensors))
        if to_all_leaves or is_partial or any(map(looks_reentrant, graph.custom)):
            inputs = None
        # Under FSDP, the graph's leaves are gathered stand-ins, whose `.grad` is its business.
        is_sharded = to_all_leaves and dtensor.any_sharded(tensors)
        visible = [x for x in graph.leaves if not (is_sharded and isinstance(x, nn.Parameter))]
        others = [p for p in {*visible, *_of_other_players()} if id(p) not in ids]
    before = list(map(grad_of, others))
    if to_all_leaves:  # DDP may write into the buckets that these are views of
        before = [grad.clone() if type(grad) is Tensor else grad for grad in before]
    try:
        if others:
            set_grads(others)
        if graph.custom and factor is not None:
            with scaling_constant_gradients(graph.custom, factor):
                torch.autograd.backward(scaled(loss, factor), None, retain_graph, inputs=inputs)
        elif inputs != []:
            torch.autograd.backward(scaled(loss, factor), None, retain_graph, inputs=inputs)
        return list(map(grad_of, tensors))
    finally:
        set_grads(tensors)
        if others:
            restore_grads(others, before)


def refuse_unreached(parameters: Parameters) -> NoReturn:
    cause = "was it detached, or computed under no_grad or from another model?"
    if not any(map(_requires_grad, parameters.tensors)):
        cause = "all of them are frozen"
    raise ValueError(f"the loss reaches none of this optimizer's parameters: {cause}")


def of_inputs(outputs: list[Tensor], inputs: Any, scale: float | None) -> tuple[Tensor, ...]:
    """The gradients of the sum of `outputs`, with a graph of their own."""
    with torch.enable_grad():
        sums = [scaled(x.sum(dtype=working_dtype(x.dtype)), scale) for x in outputs]
        found = torch.autograd.grad(sums, inputs, create_graph=True)
        return tuple(upcast(g) / (scale or 1) for g in found)


def _of_other_players() -> list[Tensor]:
    thread = threading.get_ident()
    return [p for each in every_player.others() if each.thread == thread for p in each.tensors]


def looks_reentrant(node: Any) -> bool:
    """Whether a custom function's backward runs a backward pass itself, as a checkpoint's does."""
    code = getattr(inspect.unwrap(function_of(node).backward), "__code__", None)
    return code is not None and {"backward", "enable_grad"} <= set(code.co_names)
