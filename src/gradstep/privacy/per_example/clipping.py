"""Clips each example's gradient, from a backward pass that computes no weight's gradient.

What makes up the gradients is held until all their norms are known. Where that would take too much
memory, it is let go, and a second pass makes it again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradstep.compat.internals import gradient_hooks_of
from gradstep.privacy.per_example.batch_layout import BatchLayout, Surveyor
from gradstep.privacy.per_example.composite import join
from gradstep.privacy.per_example.gradients import (
    Dense,
    ExampleGradients,
    Pieces,
    Summand,
)
from gradstep.privacy.per_example.graph import Edge, Gradients, Graph
from gradstep.privacy.per_example.hooks import hooked_parameters
from gradstep.privacy.per_example.node_replay import NodeReplay
from gradstep.privacy.per_example.plan import Plan, Use, make_plan, parameters_of
from gradstep.privacy.per_example.precision import full_precision
from gradstep.privacy.per_example.replay import Replay

ROOM = 2**32  # bytes of terms that one pass may hold
_SPARE = 2**28  # elements by which writing gradients out may add to that

Target = int | Edge
Receiver = Callable[[Target, ExampleGradients], None]


class Bound(NamedTuple):
    clip: float
    per_tensor: bool
    scale: float  # by which the losses were multiplied

    def factors(self, norms: Tensor) -> Tensor:
        """By tensor and example. An example that is not finite anywhere gets 0 everywhere."""
        total = torch.linalg.vector_norm(norms, dim=0)
        factors = (self.clip / (norms if self.per_tensor else total)).clamp(max=1 / self.scale)
        return torch.where(total.isfinite(), factors, 0).expand_as(norms)


class Clipped(NamedTuple):
    """The sum of a batch's clipped example gradients, ready to be added. Keys index parameters."""

    summands: dict[int, Summand]
    again: Callable[[Receiver], object] | None  # the second pass, for those that were let go
    rows: dict[int, int]  # of these two, which are by tensor and example, and on the host
    factors: Tensor
    norms: Tensor  # still scaled
    dropped: int  # examples that are not finite, and count as zero
    sums: dict[int, tuple[Tensor, float]]  # those that a replay has added up, and their factors
    slow: set[int]  # those that were replayed for each example

    @torch.no_grad()
    def add_to(self, totals: Mapping[int, Tensor]) -> None:
        kinds = {(total.device, total.dtype) for total in totals.values()}
        factors = {kind: self.factors.to(kind[1]).to(kind[0]).unbind() for kind in kinds}

        def factors_of(i: int) -> Tensor:
            return factors[totals[i].device, totals[i].dtype][self.rows[i]]

        def add_again(i: Any, term: ExampleGradients) -> None:
            # A device's kernels need not repeat their rounding, so the bound is checked anew.
            norms, summand = term.measure()
            before = self.norms[self.rows[i]].to(totals[i].dtype).to(norms.device)
            shrunk = factors_of(i) * (before / norms).nan_to_num(0, 1).clamp(max=1)
            summand.add_to(totals[i], shrunk.to(totals[i].dtype), not norms.isfinite().all())

        with full_precision(totals.values()):
            while self.summands:
                i, summand = self.summands.popitem()
                summand.add_to(totals[i], factors_of(i), self.dropped > 0)
            for i, (values, factor) in self.sums.items():
                totals[i].add_(values, alpha=factor)
            if self.again is not None:
                self.again(add_again)


class Clipper:
    """Clips the batches of one optimizer, and remembers what it has learned of their graphs."""

    def __init__(self) -> None:
        self.survey = Surveyor().survey
        self._hooked, self._hooked_in_a_layer = set[int](), set[int]()  # ids of parameters

    def find_hooks(self, graph: Graph, batch_layout: BatchLayout) -> None:
        on_the_way, in_a_layer = hooked_parameters(graph, batch_layout)
        self._hooked |= {id(graph.parameters[i]) for i in on_the_way}
        self._hooked_in_a_layer |= {id(graph.parameters[i]) for i in in_a_layer}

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
        parameters = graph.parameters.items()
        hooked = {i for i, p in parameters if gradient_hooks_of(p) or id(p) in self._hooked}
        whole = {i for i, p in parameters if id(p) in self._hooked_in_a_layer}
        planning = partial(make_plan, graph, batch_layout, hooked, whole)
        clipped = None
        with full_precision(graph.parameters.values()):
            with suppress(_NeedsWholeGraphError):
                clipped = _clip(graph, planning(may_replay=True), bound, retain_graph, only)
            clipped = clipped or _clip(graph, planning(may_replay=False), bound, retain_graph, only)
        clipped.slow.update(hooked)
        return clipped


class _NeedsWholeGraphError(Exception):
    """A node could not be replayed by itself."""


def _clip(
    graph: Graph, plan: Plan, bound: Bound, retain_graph: bool, only: Sequence[bool] | None
) -> Clipped:
    uses, whole, behind, held = plan
    rows = {index: i for i, index in enumerate(graph.parameters)}
    replayed = {use.target for each in uses.values() for use in each if use.make is None}
    measured: dict[int, Tensor] = {}
    summands: dict[int, Summand] = {}
    unmeasured: dict[Target, ExampleGradients] = {}
    spare = _SPARE

    def receive(target: Target, term: ExampleGradients) -> None:
        nonlocal spare
        if isinstance(target, Edge) or target in behind:
            unmeasured[target] = term
            return
        measured[target], summand = term.measure()
        if held <= ROOM or target in replayed:
            growth = (math.prod(term.shape) - term.footprint) * term.count
            if isinstance(summand, Pieces) and growth > 0:
                summand, spare = (summand, spare - growth) if growth <= spare else (term, spare)
            summands[target] = summand

    slow = _collect(graph, uses, receive, retain_graph or bool(whole or replayed) or held > ROOM)
    norms = _on_the_host(graph, measured)
    again = None
    if let_go := measured.keys() - summands.keys():
        some = {i: [use for use in each if use.target in let_go] for i, each in uses.items()}
        again = partial(_collect, graph, some, retain_graph=retain_graph)
    sums = {}
    if whole or behind:
        starts = {key: term for key, term in unmeasured.items() if isinstance(key, Edge)}
        direct = {i: unmeasured[i] for i in behind & unmeasured.keys()}
        replay = Replay(graph, sorted(whole), sorted(behind) if starts else [], starts)
        each = replay.each(retain_graph or bool(let_go or replayed))
        sums = _add_up(graph, each, direct, norms, bound, only)
    by_row = bound.factors(norms) if only is None else bound.factors(norms) * norms.new_tensor(only)
    dropped = graph.examples - int(norms.sum(0).isfinite().sum())
    return Clipped(summands, again, rows, by_row, norms, dropped, sums, slow | whole)


def _add_up(
    graph: Graph,
    replayed: Iterable[dict[int, Tensor]],
    direct: dict[int, ExampleGradients],
    norms: Tensor,
    bound: Bound,
    only: Sequence[bool] | None,
) -> dict[int, tuple[Tensor, float]]:
    """Clips each example as it is replayed. Its gradients complete its column of `norms`."""
    rows = {index: i for i, index in enumerate(graph.parameters)}
    sums: dict[int, tuple[Tensor, float]] = {}
    for example, found in enumerate(replayed):
        for i, term in direct.items():
            own = term.examples(example, example + 1).reshape_as(graph.parameters[i])
            found[i] = found[i] + own if i in found else own
        if found:
            sizes = _stacked(list(map(torch.linalg.vector_norm, found.values())))
            norms[[rows[i] for i in found], example] += sizes
        factors = bound.factors(norms[:, example]).tolist()
        for i, gradient in found.items() if only is None or only[example] else ():
            if not (factor := factors[rows[i]]):
                continue
            if i in sums:
                sums[i][0].add_(gradient, alpha=factor)
            elif graph.examples == 1:
                sums[i] = gradient, factor
            else:
                sums[i] = gradient.mul(factor).contiguous(), 1
    return sums


def _on_the_host(graph: Graph, measured: dict[int, Tensor]) -> Tensor:
    """Norms by tensor and example, in a float64 that not every device has. NaN where a loss is."""
    zeros = graph.losses * 0
    found = _stacked([*(measured.get(i, zeros) for i in graph.parameters), zeros])
    return found[:-1] + found[-1]


def _stacked(norms: list[Tensor]) -> Tensor:
    device = norms[-1].device
    return torch.stack([x if x.device == device else x.to(device) for x in norms]).cpu().double()


def _collect(
    graph: Graph, uses: dict[int, list[Use]], receive: Receiver, retain_graph: bool
) -> set[int]:
    """One backward pass. A term is passed on as soon as it is whole, to free its memory.

    Returns the parameters for which a node was called once for each example.
    """
    uses = {position: each for position, each in uses.items() if each}
    awaited = Counter(use.target for each in uses.values() for use in each)
    terms: dict[Target, list[ExampleGradients]] = defaultdict(list)
    unknown: list[tuple[Use, Gradients]] = []

    def deliver(use: Use, made: ExampleGradients | Tensor | None) -> None:
        if made is not None:
            term = Dense(made) if isinstance(made, Tensor) else made
            for step in use.steps:
                term = step(term)
            terms[use.target].append(term)
        awaited[use.target] -= 1
        if not awaited[use.target] and use.target in terms:
            receive(use.target, join(terms.pop(use.target)))

    def arrive(position: int, gradients: Gradients) -> None:
        for use in uses.pop(position):
            given = gradients if use.takes_all or use.make is None else gradients[:1]
            if all(gradient is None for gradient in given):
                deliver(use, None)
            elif use.make is None:
                unknown.append((use, [g if g is None else g.clone() for g in given]))
            else:
                deliver(use, use.make(*given))

    graph.visit(set(uses), arrive, torch.ones_like(graph.losses), retain_graph)
    for position in list(uses):  # nodes that no gradient came to
        arrive(position, [None])
    slow, replay = set[int](), NodeReplay()
    for use, (gradient, *others) in unknown:
        if gradient is None or any(other is not None for other in others):
            raise _NeedsWholeGraphError
        if (found := replay.term(use.site, gradient)) is None:
            raise _NeedsWholeGraphError
        deliver(use, found[0])
        slow |= parameters_of(graph, use.target) if found[1] else set()
    return slow
