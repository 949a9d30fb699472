"""What a loss's autograd graph shows before it is differentiated."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradstep.compat.compile import casts_to_fp16, is_compiled_region, saves_fp16
from gradstep.compat.internals import node_class, outputs_of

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


def survey(outputs: Iterable[Tensor], find_fp16: bool, ids: Collection[int] = ()) -> Survey:
    nodes: list[Any] = []
    leaves: list[Tensor] = []
    foreign: list[Tensor] = []
    custom, found = [], False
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
                custom += [] if is_compiled_region(node) else [node]
                found = found or (find_fp16 and (saves_fp16(node) or casts_to_fp16(node)))
            if find_fp16 and not found:
                for output in outputs_of(node):
                    found = found or output.dtype is torch.float16
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return Survey(leaves, foreign, custom, found and find_fp16)
