"""What a loss's autograd graph shows before it is differentiated."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter

from gradstep.compat.compile import casts_to_fp16, is_compiled_region, saves_fp16
from gradstep.compat.internals import node_class, outputs_of
from gradstep.kernels import backends

_LEAF = node_class("AccumulateGrad")
# Asking a node for its dtype is the dear part of the walk. These common ones have their input's.
_KEEP_DTYPE = {
    node_class(f"{name}Backward0")
    for name in (
        *("Addmm", "Mm", "Bmm", "Convolution", "Relu", "Gelu", "Tanh", "NllLoss"),
        *("T", "Transpose", "View", "UnsafeView", "Expand", "Clone"),
    )
}


@dataclass(slots=True)
class Survey:
    leaves: list[Tensor]  # those that were asked for
    foreign: list[Tensor]  # and the others
    # The nodes of custom autograd functions. One that runs a backward pass of its own, as a
    # reentrant checkpoint or a reversible block does, reaches leaves that the graph does not show.
    custom: list[Any]
    holds_fp16: bool
    runs_python: bool  # in a custom function or a compiled region


class _Walk(NamedTuple):
    leaves: list[Tensor]
    foreign: list[Tensor]
    holds_fp16: bool  # as far as shows outside the nodes that run Python


class Surveyor:
    """A loop builds the same graph at each step, and learning that is quicker than a survey."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._last: tuple[Any, _Walk] | None = None

    def survey(self, loss: Tensor, find_fp16: bool, ids: frozenset[int]) -> Survey:
        if (root := loss.grad_fn) is None or self._outliner is None:
            return survey([loss], find_fp16, ids)
        outline, python_nodes = self._outliner(root)
        if self._last is not None and self._last[0] == (outline, find_fp16, ids):
            return _conclude(self._last[1], python_nodes, find_fp16)
        walk, python_nodes = _walk([loss], find_fp16, ids)
        # It keeps its leaves alive, so that their ids stay theirs. An input must not be kept.
        is_lasting = all(isinstance(x, Parameter) for x in walk.foreign)
        self._last = ((outline, find_fp16, ids), walk) if is_lasting else None
        return _conclude(walk, python_nodes, find_fp16)

    @cached_property
    def _outliner(self) -> Callable[[Any], tuple[bytes, list[Any]]] | None:
        if self._backend == "eager" or not backends.numba_serves(torch.device("cpu")):
            return None
        from gradstep.kernels.cpu.outline import outliner

        return outliner()

    def __reduce__(self) -> tuple[Any, ...]:
        return Surveyor, (self._backend,)


def survey(outputs: Iterable[Tensor], find_fp16: bool, ids: Collection[int] = ()) -> Survey:
    return _conclude(*_walk(outputs, find_fp16, ids), find_fp16)


def _conclude(walk: _Walk, python_nodes: list[Any], find_fp16: bool) -> Survey:
    leaves, foreign, found = walk
    if not python_nodes:
        return Survey(leaves, foreign, python_nodes, found and find_fp16, False)
    custom = [node for node in python_nodes if not is_compiled_region(node)]
    found = find_fp16 and (found or any(map(_uses_fp16, python_nodes)))
    return Survey(leaves, foreign, custom, found, True)


def _uses_fp16(node: Any) -> bool:
    gives_fp16 = any(output.dtype is torch.float16 for output in outputs_of(node))
    return gives_fp16 or saves_fp16(node) or casts_to_fp16(node)


def _walk(
    outputs: Iterable[Tensor], find_fp16: bool, ids: Collection[int]
) -> tuple[_Walk, list[Any]]:
    nodes: list[Any] = []
    leaves: list[Tensor] = []
    foreign: list[Tensor] = []
    python_nodes, found = [], False
    for output in outputs:
        if output.grad_fn is not None:
            nodes.append(output.grad_fn)
        elif output.requires_grad:
            (leaves if id(output) in ids else foreign).append(output)
    seen = {None, *nodes}
    for node in nodes:
        if (kind := type(node)) is _LEAF:
            leaf = node.variable
            (leaves if id(leaf) in ids else foreign).append(leaf)
            found = found or leaf.dtype is torch.float16
            continue
        if kind not in _KEEP_DTYPE:
            if isinstance(node, BackwardCFunction):
                python_nodes.append(node)
            elif find_fp16 and not found:
                for output in outputs_of(node):
                    found = found or output.dtype is torch.float16
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return _Walk(leaves, foreign, found), python_nodes
