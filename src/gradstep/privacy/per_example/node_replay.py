"""The general path's short cut: each example is replayed through one node, not the whole graph.

Only an example's own loss reaches its rows of the node's output. So the node, given those rows of
the output's gradient and zeros in the others, returns that example's gradient of the weight.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradstep.compat.internals import outputs_of, saved_records
from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.privacy.per_example.row_layout import Layout

_ROOM = 2**24  # elements, for the example gradients of all uses together

Place = tuple[int, int]  # a node's position, and which of its inputs is the weight


def replay_nodes(
    graph: Graph, places: Mapping[Place, Edge], layouts: Mapping[int, Layout]
) -> dict[Place, Tensor] | None:
    """Every example's gradient at each place, or None if any of them needs the whole graph."""
    size = graph.examples * sum(math.prod(graph.shape(edge)) for edge in places.values())
    if size > _ROOM or not all(_is_simple(graph, *each, layouts) for each in places.items()):
        return None
    positions = sorted({position for position, _ in places})
    edges = [graph.gradient_edge(Edge(position, 0)) for position in positions]
    gradients = dict(
        zip(positions, graph.backward(torch.ones_like(graph.losses), edges), strict=True)
    )
    found = {}
    for position, index in places:
        values = _each(graph, position, index, gradients[position], layouts[position])
        if values is None:
            return None
        found[position, index] = values
    return found


def _is_simple(graph: Graph, place: Place, weight: Edge, layouts: Mapping[int, Layout]) -> bool:
    """A user's own backward may do anything, such as run autograd itself."""
    node = graph.nodes[position := place[0]]
    return (
        position in layouts
        and not isinstance(node, BackwardCFunction)
        and len(outputs_of(node)) == 1
        and graph.is_real(Edge(position, 0))
        and graph.is_real(weight)
        # Under checkpointing, each call would compute its whole block again.
        and not any(record.unpack_hook for _, record in saved_records(node))
    )


def _each(
    graph: Graph, position: int, index: int, gradient: Tensor | None, layout: Layout
) -> Tensor | None:
    # Zero times one example's NaN spoils the others, here or further on. `Replay` keeps them apart.
    if gradient is None or gradient.layout is not torch.strided or not gradient.isfinite().all():
        return None
    node, weight = graph.nodes[position], graph.inputs[position][index]
    assert weight is not None
    given = torch.zeros_like(gradient, memory_format=torch.contiguous_format)
    rows, source = (
        x.unflatten(layout.dim, (layout.outer, graph.examples, layout.inner)).unbind(layout.dim + 1)
        for x in (given, gradient)
    )

    def run() -> Tensor | None:
        results = node(given)
        result = results[index] if isinstance(results, tuple) else results
        # The engine sums a broadcast gradient down. The result may be a view of what was given.
        return (
            None
            if result is None
            else upcast(result.to_dense()).sum_to_size(graph.shape(weight)).clone()
        )

    if (of_nobody := run()) is None or of_nobody.count_nonzero():
        return None
    values = []
    for own, true in zip(rows, source, strict=True):
        own.copy_(true)
        values.append(run())
        own.zero_()
    return torch.stack(values)  # type: ignore[arg-type]
