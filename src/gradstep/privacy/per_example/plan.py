"""Decides how each use of a weight gives its example gradients.

Every edge from a shared tensor into the examples' rows is a use. It gives a term by its layer
kind's fast path, or by replaying its node, or else sends the parameters behind it to `Replay`.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from gradstep.compat.internals import outputs_of
from gradstep.privacy.per_example import node_replay
from gradstep.privacy.per_example.batch_layout import BatchLayout
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.privacy.per_example.site import ALL_OUTPUTS, KINDS, Maker, Site
from gradstep.privacy.per_example.views import Step, follow


class Use(NamedTuple):
    site: Site
    make: Maker | None  # None if the node is to be replayed
    takes_all: bool  # outputs' gradients, and not only the first one's
    steps: list[Step]  # from the gradient of the node's input to the target's
    target: int | Edge  # a parameter, or a shared tensor that is computed from parameters


class Plan(NamedTuple):
    uses: dict[int, list[Use]]  # by node
    whole: set[int]  # these two are `Replay`'s
    behind: set[int]
    held: int  # bytes, at least, that the terms take up until all norms are known


def make_plan(
    graph: Graph, batch_layout: BatchLayout, hooked: set[int], whole: set[int], may_replay: bool
) -> Plan:
    """Autograd takes terms to the parameters in `hooked`, and those in `whole` get no terms.

    `may_replay` allows replaying single nodes.
    """
    shared = graph.weights | batch_layout.shared
    if graph.examples == 1 or len(graph.nodes) - 1 in shared:
        return Plan({}, set(graph.parameters), set(), 0)
    found: list[tuple[int, Use]] = []
    unknown: list[Edge] = []
    may_replay, held = may_replay and not whole, 0
    for position, inputs in enumerate(graph.inputs):
        if position in shared or position in batch_layout.silent:
            continue
        output = None
        for index, edge in enumerate(inputs):
            if edge is None or edge.position not in shared:
                continue
            node, layout = graph.nodes[position], batch_layout.of(position)
            output = output or outputs_of(node)[0]
            if layout is None or output.dtype.is_complex:
                unknown.append(edge)
                may_replay = False
                continue
            site = Site(node, index, graph.shape(edge), tuple(output.shape), layout, graph.examples)
            make = kind(site) if (kind := KINDS.get(graph.kinds[position])) else None
            if make is None:
                unknown.append(edge)
                may_replay = may_replay and graph.is_real(edge) and node_replay.can_replay(node)
            is_hooked = hooked and not hooked.isdisjoint(graph.parameters_behind(edge.position))
            steps, target = ([], edge) if is_hooked else follow(graph, edge)
            found.append((position, Use(site, make, kind in ALL_OUTPUTS, steps, target)))
            written_out = 4 * graph.examples * math.prod(site.shape)
            width = math.prod(site.output_shape) // site.output_shape[layout.dim]
            held += min(written_out, graph.examples * layout.rows * width * output.dtype.itemsize)
    if not may_replay:
        whole = whole.union(*(graph.parameters_behind(edge.position) for edge in unknown))
    uses, behind = defaultdict(list), set[int]()
    for position, use in found:
        reached = parameters_of(graph, use.target) - whole
        if isinstance(use.target, Edge):
            behind |= reached
        if reached:
            uses[position].append(use)
    return Plan(uses, whole, behind, held)


def parameters_of(graph: Graph, target: int | Edge) -> set[int]:
    return graph.parameters_behind(target.position) if isinstance(target, Edge) else {target}
