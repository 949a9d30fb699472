"""The part of a loss's autograd graph that leads to the private parameters.

Reading the graph, and not hooking layers, is what lets no use of a weight escape: each one is an
edge that leads to its parameter.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradstep.compat.internals import outputs_of

# Nodes that pass a tensor on with the same elements, in the same order or in another.
COPIES = {"ToCopyBackward0", "CloneBackward0", "AliasBackward0"}
RESHAPES = {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "UnsqueezeBackward0"}
RESHAPES |= {f"SqueezeBackward{i}" for i in range(3)}
PERMUTATIONS = {"TBackward0", "TransposeBackward0", "PermuteBackward0"}
# A slice is no mere view, since its size may follow that of the batch.
_PASSING = COPIES | RESHAPES | PERMUTATIONS | {"SelectBackward0"}

Gradients = Sequence[Tensor | None]  # of a node's outputs


class Edge(NamedTuple):
    position: int
    output: int


_new_edge = partial(tuple.__new__, Edge)  # a third of the time of `Edge(...)`


def signed(number: Any) -> Any:
    """A node gives its negative integers back unsigned."""
    return number - 2**64 if number is not None and number >= 2**63 else number


class Graph:
    """Nodes stand after their inputs. An input that leads to no private parameter is None."""

    def __init__(self, losses: Tensor, parameters: Sequence[Tensor]) -> None:
        self.losses, self.examples = losses, len(losses)
        self.nodes: list[Any] = []
        self.kinds: list[str] = []
        self.inputs: list[tuple[Edge | None, ...]] = []
        self.parameters: dict[int, Tensor] = {}  # by index in the optimizer
        self.leaves: dict[int, int] = {}  # from position to that index
        self.weights: set[int] = set()  # the leaves, and mere casts and views of them
        if losses.grad_fn is not None:
            self._walk(
                losses.grad_fn, {id(p): i for i, p in enumerate(parameters) if p.requires_grad}
            )

    def shape(self, edge: Edge) -> tuple[int, ...]:
        return tuple(outputs_of(self.nodes[edge.position])[edge.output].shape)

    def is_real(self, edge: Edge) -> bool:
        return not outputs_of(self.nodes[edge.position])[edge.output].dtype.is_complex

    def gradient_edge(self, edge: Edge) -> GradientEdge:
        return GradientEdge(self.nodes[edge.position], edge.output)

    def parameters_behind(self, position: int) -> set[int]:
        return {self.leaves[i] for i in self.behind(position) if i in self.leaves}

    def behind(self, position: int) -> set[int]:
        """The node, and all that it is computed from."""
        seen, pending = {position}, [position]
        for current in pending:
            fresh = {edge.position for edge in self.inputs[current] if edge} - seen
            seen |= fresh
            pending += fresh
        return seen

    def backward(self, seeds: Tensor, inputs: Sequence[Any], retain_graph: bool = True) -> Any:
        """The gradient of the losses, weighted by `seeds`, at parameters or edges."""
        return torch.autograd.grad(self.losses, inputs, seeds, retain_graph, allow_unused=True)

    def visit(
        self,
        positions: Collection[int],
        arrive: Callable[[int, Gradients], None],
        seeds: Tensor,
        retain_graph: bool = True,
    ) -> None:
        """A backward pass that shows these nodes' gradients, and computes no weight's."""
        # Autograd stops at the earliest nodes, without running them, and passes through the others.
        later, reached = [], set[int]()
        for position, inputs in enumerate(self.inputs):
            for edge in inputs:
                if edge and edge.position in reached:
                    reached.add(position)
                    break
            if position in positions:
                later += [position] if position in reached else []
                reached.add(position)
        earliest = {i: len(outputs_of(self.nodes[i])) for i in sorted({*positions} - {*later})}
        if not earliest:
            return
        edges = [GradientEdge(self.nodes[i], k) for i, n in earliest.items() for k in range(n)]
        with ExitStack() as hooks:
            for position in later:
                hooks.enter_context(
                    self.nodes[position].register_prehook(partial(arrive, position))
                )
            gradients = list(self.backward(seeds, edges, retain_graph))
        for position, outputs in reversed(earliest.items()):
            arrive(position, gradients[-outputs:])
            del gradients[-outputs:]

    def _walk(self, root: Any, indices: dict[int, int]) -> None:
        positions: dict[Any, int | None] = {None: None}
        stack: list[tuple[Any, Any]] = [(root, None)]
        while stack:
            node, children = stack.pop()
            if node in positions:
                continue
            if children is None:
                stack.append((node, children := node.next_functions))
                for child, _ in children:
                    if child not in positions:
                        stack.append((child, None))
                continue
            inputs, leads_on = [], False
            for child, output in children:
                at = positions[child]
                inputs.append(None if at is None else _new_edge((at, output)))
                leads_on = leads_on or at is not None
            kind, position = type(node).__name__, len(self.nodes)
            index = indices.get(id(node.variable)) if kind == "AccumulateGrad" else None
            if index is None and not leads_on:
                positions[node] = None
                continue
            if index is not None:
                self.leaves[position], self.parameters[index] = index, node.variable
            if index is not None or (kind in _PASSING and inputs[0].position in self.weights):  # type: ignore[union-attr]
                self.weights.add(position)
            positions[node] = position
            self.nodes.append(node)
            self.kinds.append(kind)
            self.inputs.append(tuple(inputs))
