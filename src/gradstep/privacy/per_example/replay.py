"""The general path: a backward pass for each example, through any graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.gradients import ExampleGradients
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.privacy.per_example.stand_ins import finite_saved_tensors


class Replay:
    """The gradients of the parameters in `whole` come from the losses, through the whole graph.

    Those in `behind` are reached only through tensors that all examples share, such as a normalised
    weight or a regulariser. For them it is enough to start from `starts`, the example gradients of
    those tensors, which costs nothing per example of the batch.
    """

    def __init__(
        self,
        graph: Graph,
        whole: list[int],
        behind: list[int],
        starts: Mapping[Edge, ExampleGradients],
    ) -> None:
        self._graph, self._whole, self._behind, self._starts = graph, whole, behind, starts

    def each(self, retain_graph: bool) -> Iterator[dict[int, Tensor]]:
        """Each example's gradients, by the parameter's index."""
        examples = self._graph.examples
        with ExitStack() as stack:
            # A NaN in one example's activations, times the zero that leaves it out, would spoil
            # the gradient of every other example, and so let one example erase them all.
            if examples > 1 and self._is_spoiled():
                stack.enter_context(finite_saved_tensors(self._graph))
                if self._is_spoiled():
                    raise RuntimeError(
                        "an example's gradient is not finite, and on the general path it cannot be "
                        "kept apart from the other examples' gradients"
                    )
            for i in range(examples):
                yield self._gradients(i, retain_graph or i < examples - 1)

    def _is_spoiled(self) -> bool:
        return not all(g.isfinite().all() for g in self._gradients(None, True).values())

    def _gradients(self, example: int | None, retain_graph: bool) -> dict[int, Tensor]:
        """Of one example or, for None, of no example at all."""
        graph, found = self._graph, dict[int, Tensor | None]()
        if self._behind:
            outputs: Any = [graph.gradient_edge(edge) for edge in self._starts]
            seeds = [
                _start(term, example, graph.shape(edge)) for edge, term in self._starts.items()
            ]
            inputs = [graph.parameters[i] for i in self._behind]
            gradients = torch.autograd.grad(outputs, inputs, seeds, True, allow_unused=True)
            found.update(zip(self._behind, gradients, strict=True))
        if self._whole:
            taken = torch.zeros_like(graph.losses)
            if example is not None:
                taken[example] = 1
            gradients = graph.backward(
                taken, [graph.parameters[i] for i in self._whole], retain_graph
            )
            found.update(zip(self._whole, gradients, strict=True))
        return {i: upcast(g.to_dense()) for i, g in found.items() if g is not None}


def _start(term: ExampleGradients, example: int | None, shape: Sequence[int]) -> Tensor:
    values = term.examples(example or 0, (example or 0) + 1).reshape(shape)
    return torch.zeros_like(values) if example is None else values
