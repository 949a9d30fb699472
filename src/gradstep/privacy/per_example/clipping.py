"""Clips each example's gradient, from one backward pass that computes no weight's gradient.

Every edge from a shared tensor into the examples' rows is a use. It gives a term by its layer
kind's fast path, or else sends the parameters behind it down the general path.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradstep.compat.internals import gradient_hooks_of, saved
from gradstep.privacy.per_example import layers
from gradstep.privacy.per_example.batch_layout import BatchLayout, Surveyor
from gradstep.privacy.per_example.gradients import Dense, ExampleGradients, Summand, join, norms_of
from gradstep.privacy.per_example.graph import COPIES, RESHAPES, TRANSPOSE, Edge, Graph
from gradstep.privacy.per_example.hooks import hooked_parameters
from gradstep.privacy.per_example.layers import Maker, Site
from gradstep.privacy.per_example.node_replay import Place, replay_nodes
from gradstep.privacy.per_example.precision import full_precision
from gradstep.privacy.per_example.replay import Replay


class Bound(NamedTuple):
    clip: float
    per_tensor: bool
    scale: float  # by which the losses were multiplied


class Clipped(NamedTuple):
    """The sum of a batch's clipped example gradients, ready to be added. Keys index parameters."""

    summands: dict[int, Summand]
    factors: dict[int, Tensor]
    norms: Tensor  # by tensor and example, and still scaled
    dropped: int  # examples that are not finite, and count as zero
    sums: dict[int, Tensor]  # those that a replay has added up already
    slow: list[int]  # those that were replayed for each example

    @torch.no_grad()
    def add_to(self, totals: Mapping[int, Tensor]) -> None:
        with full_precision(totals.values()):
            while self.summands:
                i, summand = self.summands.popitem()
                summand.add_to(totals[i], self.factors[i].to(totals[i]), self.dropped > 0)
            for i, values in self.sums.items():
                totals[i].add_(values)


class _Use(NamedTuple):
    make: Maker
    steps: list[
        Callable[[ExampleGradients], ExampleGradients]
    ]  # from the gradient of the node's input to the target's
    target: int | Edge  # a parameter, or a shared tensor that is computed from parameters


class Clipper:
    """Clips the batches of one optimizer, and remembers what it has learned of their graphs."""

    def __init__(self) -> None:
        self.survey = Surveyor().survey
        self._hooked = set[int]()  # ids of parameters

    def find_hooks(self, graph: Graph, batch_layout: BatchLayout) -> None:
        self._hooked |= {id(graph.parameters[i]) for i in hooked_parameters(graph, batch_layout)}

    @torch.no_grad()
    def clip(
        self,
        graph: Graph,
        batch_layout: BatchLayout,
        bound: Bound,
        retain_graph: bool,
        only: Sequence[bool] | None = None,
    ) -> Clipped:
        """`only` says which examples go into the sum."""
        hooked = {
            i for i, p in graph.parameters.items() if gradient_hooks_of(p) or id(p) in self._hooked
        }
        with full_precision(graph.parameters.values()):
            return _clip(graph, _plan(graph, batch_layout, hooked), bound, retain_graph, only)


def _clip(
    graph: Graph, plan: "_Plan", bound: Bound, retain_graph: bool, only: Sequence[bool] | None
) -> Clipped:
    (uses, whole, behind, slow), (clip, per_tensor, scale) = plan, bound
    row = {index: i for i, index in enumerate(graph.parameters)}
    norms = graph.losses.new_zeros((len(row), graph.examples), dtype=torch.float64)
    norms[:, ~graph.losses.isfinite()] = torch.nan
    summands: dict[int, Summand] = {}
    unmeasured: dict[int | Edge, ExampleGradients] = {}

    def receive(target: int | Edge, term: ExampleGradients) -> None:
        if isinstance(target, Edge) or target in behind:
            unmeasured[target] = term
        else:
            found, summands[target] = term.measure()
            norms[row[target]].add_(found.to(norms.device))

    def factors_of(norms: Tensor) -> Tensor:
        """By tensor and example. An example that is not finite anywhere gets 0 everywhere."""
        total = torch.linalg.vector_norm(norms, dim=0)
        factors = (clip / (norms if per_tensor else total)).clamp(max=1 / scale)
        return torch.where(total.isfinite(), factors, 0).expand_as(norms)

    sums: dict[int, Tensor] = {}
    _collect(graph, uses, receive, retain_graph or bool(whole))
    starts = {key: term for key, term in unmeasured.items() if isinstance(key, Edge)}
    replay = Replay(graph, sorted(whole), sorted(behind) if starts else [], starts)
    for example, found in enumerate(replay.each(retain_graph) if whole or behind else ()):
        for i in behind & unmeasured.keys():
            direct = unmeasured[i].examples(example, example + 1).reshape_as(graph.parameters[i])
            found[i] = found[i] + direct if i in found else direct
        for i, gradient in found.items():
            norms[row[i], example] += norms_of(gradient[None])[0].to(norms.device)
        factors = factors_of(norms[:, example]).tolist()
        for i, gradient in found.items() if only is None or only[example] else ():
            if factor := factors[row[i]]:
                if i not in sums:
                    sums[i] = torch.zeros_like(gradient)
                sums[i].add_(gradient, alpha=factor)
    by_row = factors_of(norms) if only is None else factors_of(norms) * norms.new_tensor(only)
    dropped = graph.examples - int(norms.sum(0).isfinite().sum())
    return Clipped(
        summands, {i: by_row[row[i]] for i in summands}, norms, dropped, sums, sorted(slow)
    )


class _Plan(NamedTuple):
    uses: dict[int, list[_Use]]  # by node
    whole: set[int]  # these two are `Replay`'s
    behind: set[int]
    slow: set[int]  # `whole`, or those that single nodes were replayed for


def _plan(graph: Graph, batch_layout: BatchLayout, hooked: set[int]) -> _Plan:
    if graph.examples == 1:
        return _Plan({}, set(graph.parameters), set(), set(graph.parameters))
    shared = graph.weights | batch_layout.shared
    whole = set(hooked)
    if len(graph.nodes) - 1 in shared:
        whole = set(graph.parameters)
    found: list[tuple[int, _Use]] = []
    unknown: dict[Place, Edge] = {}
    for position, inputs in enumerate(graph.inputs):
        if position in shared or position in batch_layout.silent:
            continue
        for index, edge in enumerate(inputs):
            if edge is None or edge.position not in shared:
                continue
            kind, layout = (
                layers.KINDS.get(graph.kinds[position]),
                batch_layout.layouts.get(position),
            )
            make = None
            if kind is not None and layout is not None and graph.is_real(Edge(position, 0)):
                shapes = graph.shape(edge), graph.shape(Edge(position, 0))
                make = kind(Site(graph.nodes[position], index, *shapes, layout, graph.examples))
            if make is None:
                unknown[position, index] = edge
            else:
                found.append((position, _Use(make, *_follow(graph, edge))))
    slow = whole.union(*(graph.parameters_behind(edge.position) for edge in unknown.values()))
    replayed = replay_nodes(graph, unknown, batch_layout.layouts) if unknown and not whole else None
    whole = slow if replayed is None else whole
    for place, values in (replayed or {}).items():
        found.append((place[0], _Use(partial(_known, values), *_follow(graph, unknown[place]))))
    uses, behind = defaultdict(list), set[int]()
    for position, use in found:
        if isinstance(use.target, Edge):
            reached = graph.parameters_behind(use.target.position) - whole
            behind |= reached
        else:
            reached = {use.target} - whole
        if reached:
            uses[position].append(use)
    return _Plan(uses, whole, behind, slow)


def _known(values: Tensor, output_gradient: Tensor) -> Tensor:
    return values


def _follow(
    graph: Graph, edge: Edge
) -> tuple[list[Callable[[ExampleGradients], ExampleGradients]], int | Edge]:
    """Takes a term towards its parameter, for as long as that needs no autograd."""
    steps: list[Callable[[ExampleGradients], ExampleGradients]] = []
    reshaped = False
    while edge.position not in graph.leaves:
        kind, node = graph.kinds[edge.position], graph.nodes[edge.position]
        source = graph.inputs[edge.position][0]
        if source is None or (
            source.position not in graph.weights and kind not in COPIES | RESHAPES
        ):
            return steps, edge
        if kind == TRANSPOSE and not reshaped and len(graph.shape(edge)) == 2:
            steps.append(lambda term: term.transposed())
        elif kind == "EmbeddingBackward0":
            lookup = layers.lookup_of(node, graph.shape(source))
            steps.append(partial(_look_up, lookup, saved(node, "indices").flatten()))
            reshaped = False
        elif kind in RESHAPES:
            reshaped = True
        elif kind not in COPIES:
            return steps, edge
        edge = source
    return steps, graph.leaves[edge.position]


def _look_up(
    lookup: Callable[[Tensor, Tensor], ExampleGradients], indices: Tensor, term: ExampleGradients
) -> ExampleGradients:
    """A table of positions, of which every example reads the same rows."""
    values = term.examples(0, term.count).reshape(term.count, len(indices), -1)
    return lookup(indices.expand(term.count, -1), values)


def _collect(
    graph: Graph,
    uses: dict[int, list[_Use]],
    receive: Callable[[int | Edge, ExampleGradients], None],
    retain_graph: bool,
) -> None:
    """The one backward pass. A term is passed on as soon as it is whole, to free its memory."""
    awaited = Counter(use.target for each in uses.values() for use in each)
    terms: dict[int | Edge, list[ExampleGradients]] = defaultdict(list)

    def arrive(position: int, gradients: Sequence[Tensor | None]) -> None:
        for make, steps, target in uses.pop(position):
            if gradients[0] is not None:
                made = make(gradients[0])
                term = Dense(made) if isinstance(made, Tensor) else made
                for step in steps:
                    term = step(term)
                terms[target].append(term)
            awaited[target] -= 1
            if not awaited[target] and target in terms:
                receive(target, join(terms.pop(target)))

    # Autograd stops at the earliest uses, without running them, and passes through the others.
    after_a_use: set[int] = set()
    for position, inputs in enumerate(graph.inputs):
        if any(e and (e.position in uses or e.position in after_a_use) for e in inputs):
            after_a_use.add(position)
    earliest = [position for position in uses if position not in after_a_use]
    if not earliest:
        return
    with ExitStack() as hooks:
        for position in uses.keys() & after_a_use:
            hooks.enter_context(graph.nodes[position].register_prehook(partial(arrive, position)))
        edges = [graph.gradient_edge(Edge(position, 0)) for position in earliest]
        gradients = graph.backward(torch.ones_like(graph.losses), edges, retain_graph)
    for position, gradient in zip(earliest, gradients, strict=True):
        arrive(position, [gradient])
    for position in list(uses):  # nodes that no gradient came to
        arrive(position, [None])
