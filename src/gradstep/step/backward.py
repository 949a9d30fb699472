"""The calls into autograd.

A backward pass accumulates into `.grad`, as `loss.backward()` does, so that hooks, reversible
layers, reentrant checkpoints, DDP and FSDP all work. The gradients are then taken out again, and
every `.grad` that is not ours is as it was.
"""

import inspect
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradstep.compat import dtensor
from gradstep.compat.internals import function_of, run_backward
from gradstep.kernels.element import upcast, working_dtype
from gradstep.step.constant_gradients import scaling_constant_gradients
from gradstep.step.graph import Survey
from gradstep.step.parameters import Parameters, every_player

grad_of, requires_grad = attrgetter("grad"), attrgetter("requires_grad")


def any_tensor(values: Iterable[Tensor | None]) -> bool:
    return any(map(is_not, values, repeat(None)))


def set_grads(parameters: Iterable[Tensor], values: Iterable[Tensor | None] = repeat(None)) -> None:
    for parameter, value in zip(parameters, values, strict=False):
        parameter.grad = value


def restore_grads(parameters: Iterable[Tensor], values: Iterable[Tensor | None]) -> None:
    """Also a float32 `.grad` of a half-precision weight, which torch would refuse to assign."""
    for parameter, value in zip(parameters, values, strict=True):
        try:
            parameter.grad = value
        except RuntimeError:
            if value is None or value.shape != parameter.shape:
                raise
            stand_in = value.data.to(parameter) if value.is_sparse else parameter.data
            data, value.data = value.data, stand_in
            parameter.grad, value.data = value, data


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
        raise ValueError(
            f"got a {type(loss).__name__} of {len(loss)} values for one model. Pass only the loss, "
            "and add up several losses."
        )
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
    tensors: list[Tensor],
    retain_graph: bool,
    to_all_leaves: bool = False,
) -> list[Tensor | None]:
    """The gradient of `factor * loss` for each of `tensors`, added to the `.grad` that it has.

    They are left with no `.grad`.
    """
    inputs = tuple(filter(requires_grad, graph.leaves)) if graph.foreign else ()
    try:
        if graph.custom or to_all_leaves:
            inputs = () if inputs and (to_all_leaves or may_hide(graph, tensors)) else inputs
            constants = (
                scaling_constant_gradients(graph.custom, factor) if factor else nullcontext()
            )
            with _keeping_other_grads(graph, tensors, to_all_leaves), constants:
                run_backward(scaled(loss, factor), retain_graph, inputs)
        elif inputs or not graph.foreign:
            run_backward(loss if factor is None else scaled(loss, factor), retain_graph, inputs)
        return list(map(grad_of, tensors))
    finally:
        for tensor in tensors:
            tensor.grad = None


def may_hide(graph: Survey, tensors: list[Tensor]) -> bool:
    """Whether a custom function may reach some of `tensors` in a backward pass of its own.

    Autograd would then leave it out of a pass to the leaves that show, or refuse that pass.
    """
    if not graph.custom:
        return False
    count = len(graph.leaves)
    is_partial = count < len(tensors) and count < sum(map(requires_grad, tensors))
    return is_partial or is_reentrant(graph)


@contextmanager
def _keeping_other_grads(graph: Survey, tensors: list[Tensor], is_wrapped: bool) -> Iterator[None]:
    """For a pass that may reach other leaves, and hidden parameters of other players."""
    # Under FSDP, the graph's leaves are gathered stand-ins, whose `.grad` is its business.
    is_sharded = is_wrapped and dtensor.any_sharded(tensors)
    others = [x for x in graph.foreign if not (is_sharded and isinstance(x, nn.Parameter))]
    thread = threading.get_ident()
    if players := [
        x for x in every_player.others() if x.thread == thread and x.tensors is not tensors
    ]:
        ours = set(map(id, tensors))
        others += [p for player in players for p in player.tensors if id(p) not in ours]
    before = {p: p.grad for p in others if p.grad is not None}
    set_grads(before)
    if is_wrapped:  # DDP may write into the buckets that these are views of
        before = {p: grad.clone() if type(grad) is Tensor else grad for p, grad in before.items()}
    try:
        yield
    finally:
        set_grads([p for p in others if p.grad is not None])
        restore_grads(before, before.values())


def refuse_unreached(parameters: Parameters) -> NoReturn:
    cause = "was it detached, or computed under no_grad or from another model?"
    if not any(map(requires_grad, parameters.tensors)):
        cause = "all of them are frozen"
    raise ValueError(f"the loss reaches none of this optimizer's parameters: {cause}")


def of_inputs(outputs: list[Tensor], inputs: Any, scale: float | None) -> tuple[Tensor, ...]:
    """The gradients of the sum of `outputs`, with a graph of their own."""
    with torch.enable_grad():
        sums = [scaled(x.sum(dtype=working_dtype(x.dtype)), scale) for x in outputs]
        found = torch.autograd.grad(sums, inputs, create_graph=True)
        return tuple(upcast(g) / (scale or 1) for g in found)


def is_reentrant(graph: Survey) -> bool:
    return any(map(_looks_reentrant, set(map(function_of, graph.custom))))


@lru_cache(maxsize=256)
def _looks_reentrant(function: Any) -> bool:
    """Whether its backward runs a backward pass itself, as a checkpoint's does."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    return code is not None and {"backward", "enable_grad"} <= set(code.co_names)
