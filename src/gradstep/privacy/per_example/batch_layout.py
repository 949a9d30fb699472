"""Which tensors of a graph all examples share, and where each example's rows lie in the others.

Nothing is assumed about batch dimensions. It is measured, and remembered for later graphs of the
same form. Rows that mix look just like a table that all examples share: a trial tells them apart.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gradstep.compat.internals import has_saved, outputs_of, saved, saves_tensor
from gradstep.privacy.per_example import routing
from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.privacy.per_example.probe import (
    NOBODY,
    SEVERAL,
    Finding,
    probe,
    probe_some,
    row_sizes,
    surely_reached,
    uneven_seeds,
)
from gradstep.privacy.per_example.row_layout import Layout, Ragged, fitting, tells_apart
from gradstep.privacy.per_example.stand_ins import zeros_filled

_REMEMBERED = 256  # forms of graph


@dataclass
class BatchLayout:
    examples: int
    shared: set[int] = field(default_factory=set)  # these nodes reach several examples' losses
    suspects: set[int] = field(default_factory=set)  # those, and any that would but for a zero
    layouts: dict[int, Layout] = field(default_factory=dict)  # of nodes that take a shared input
    ragged: dict[int, Ragged] = field(default_factory=dict)  # of those that have no regular one
    silent: set[int] = field(default_factory=set)  # no example's loss depends on these
    unproven: dict[int, Tensor] = field(default_factory=dict)  # rows that left a layout open
    reusable: bool = True
    was_ragged: bool = False  # whether any graph of this form was, so that equal shares are chance
    broadcast: list[list[bool]] = field(default_factory=list)  # which sizes of `shared` are 1
    shapes: list[tuple[int, ...]] | None = None  # of all nodes, if other lengths may move rows

    def of(self, position: int) -> Layout | Ragged | None:
        return self.layouts.get(position) or self.ragged.get(position)


class Surveyor:
    def __init__(self) -> None:
        self._known: dict[Hashable, BatchLayout] = {}
        # If the last probe met routing by an index: the parameters behind its shared tensors.
        self._sharing: set[int] | None = None

    def survey(self, graph: Graph, roots: Sequence[nn.Module]) -> BatchLayout:
        if graph.examples == 1:
            return BatchLayout(1)  # an ordinary backward pass is that example's gradient
        form = _form(graph, roots)
        known = self._known.pop(form, None)
        found = None if known is None else _reuse(known, graph)
        if found is None:
            found = self._probe(graph)
            found.suspects, found.broadcast = set(found.shared), _ones(graph, found.shared)
            owners = (layout.owners(graph.examples) for layout in found.ragged.values())
            found.was_ragged = bool(known and known.was_ragged) or any(map(tells_apart, owners))
            if found.silent:
                # No gradient passes a layer of zeros, but its own is made of what lies behind it.
                with zeros_filled(graph) as has_zeros:
                    found.suspects |= _measure(graph, probe(graph)).shared if has_zeros else set()
            known = found
        assert known is not None
        self._known[form] = known
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    def _probe(self, graph: Graph) -> BatchLayout:
        """A graph that routes rows is probed at every batch, so only where that tells something."""
        if self._sharing is not None:
            shared = graph.weights | _computed_from(graph, self._sharing)
            if _is_routed(graph, shared):
                others = set(range(len(graph.nodes))) - graph.weights
                doubtful = others - surely_reached(graph, others)
                watched = (doubtful | _takers(graph, shared | doubtful)) & others
                with suppress(_UnwatchedError):
                    if not (finding := probe_some(graph, watched)).murky:
                        return _measure(graph, finding, unwatched=others - watched)
        found = _measure(graph, probe(graph))
        behind = set[int]().union(*map(graph.parameters_behind, found.shared))
        self._sharing = behind if _is_routed(graph, found.shared) else None
        found.reusable &= self._sharing is None
        return found


class _UnwatchedError(Exception):
    """A node turns out to matter whose rows the probe did not follow."""


def _computed_from(graph: Graph, parameters: set[int]) -> set[int]:
    """The nodes that have no other parameters behind them."""
    found = {position for position, index in graph.leaves.items() if index in parameters}
    for position, inputs in enumerate(graph.inputs) if found else ():
        if position not in graph.leaves and all(e.position in found for e in inputs if e):
            found.add(position)
    return found


def _takers(graph: Graph, positions: set[int]) -> set[int]:
    inputs = enumerate(graph.inputs)
    return {i for i, edges in inputs for edge in edges if edge and edge.position in positions}


def _is_routed(graph: Graph, shared: set[int]) -> bool:
    return any(i not in shared for i in routing.going_by_index(graph))


def _measure(graph: Graph, finding: Finding, unwatched: set[int] | None = None) -> BatchLayout:
    """The `unwatched` nodes get a gradient, but the probe did not follow their rows."""
    found = BatchLayout(graph.examples, reusable=unwatched is None)
    outputs: dict[int, list[list[Tensor]]] = {}
    for edge, owners in finding.owners.items():
        if any((along != NOBODY).any() for along in owners):
            outputs.setdefault(edge.position, []).append(owners)
    shared, stretches = set(graph.weights), True
    for position, inputs in enumerate(graph.inputs):
        if position in shared:
            continue
        edges = [edge for edge in inputs if edge]
        own = [edge for edge in edges if edge.position not in shared]
        is_all_shared = found.silent.issuperset(edge.position for edge in own)
        if unwatched and position in unwatched:
            if is_all_shared or len(own) < len(edges):
                raise _UnwatchedError
        elif position not in outputs:
            if position in finding.murky:
                found.reusable = False
            else:
                found.silent.add(position)
        elif is_all_shared and any(map(_has_several, outputs[position])):
            # What lies behind a silent input is shared too, though no gradient shows it yet.
            joining = {position}.union(*(graph.behind(edge.position) for edge in own)) - shared
            found.shared |= joining
            shared |= joining
        else:
            if len(own) < len(edges):
                _find_layout(found, graph, position, finding)
            if not found.reusable:
                continue
            # Examples that come first only because a dimension before them is 1 may not stay first.
            shape = graph.shape(Edge(position, 0))
            if shape[:1] == (1,) and next((n for n in shape if n > 1), 1) == graph.examples:
                stretches = False
            near = {e: finding.owners[e] for e in (*own, Edge(position, 0)) if e in finding.owners}
            found.reusable = not routing.goes_by_value(graph, position, near)
    if found.reusable and not (stretches and all(x.outer == 1 for x in found.layouts.values())):
        found.shapes = _shapes(graph)
    return found


def _has_several(owners: list[Tensor]) -> bool:
    return all((along == SEVERAL).any() for along in owners)


def _owners(graph: Graph, position: int, finding: Finding) -> list[Tensor]:
    """Of the rows of a node's first output, and of any that is like it, such as a cell's state."""
    first, *others = (Edge(position, i) for i in range(len(outputs_of(graph.nodes[position]))))
    owners = finding.owners.get(first, [])
    for edge in others:
        if edge in finding.owners and graph.shape(edge) == graph.shape(first):
            owners = list(map(_merged, owners or finding.owners[edge], finding.owners[edge]))
    return owners


def _merged(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == NOBODY, b, torch.where((b == NOBODY) | (a == b), a, SEVERAL))


def _find_layout(found: BatchLayout, graph: Graph, position: int, finding: Finding) -> None:
    owners = _owners(graph, position, finding) if graph.shape(Edge(position, 0)) else []
    layouts = fitting(owners, found.examples)
    # In a node that one example alone reaches, any dimension fits, but the first holds the rows.
    dim = next((i for i, along in enumerate(owners) if not (along == SEVERAL).any()), None)
    if dim is not None and not finding.murky and (not layouts or layouts[0].dim > dim):
        ragged, layouts = Ragged(dim, owners[dim]), []
        width = math.prod(graph.shape(Edge(position, 0))) // len(owners[dim])
        if not ragged.is_lopsided(found.examples, width):
            found.ragged[position] = ragged
    if not layouts:
        found.reusable = False
        return
    layout = found.layouts[position] = layouts[0]
    along = owners[layout.dim]
    if layouts[-1].dim != layout.dim or not tells_apart(along):
        found.reusable = False
    elif len(layouts) > 1:
        found.unproven[position] = along == NOBODY


def _reuse(known: BatchLayout, graph: Graph) -> BatchLayout | None:
    """What an earlier probe says about this graph, if it says enough."""
    if not known.reusable or known.was_ragged or graph.examples > known.examples:
        return None
    if known.shapes is not None and not _only_batch_differs(known.shapes, known.examples, graph):
        return None
    if known.shared and _ones(graph, known.shared) != known.broadcast:
        return None  # one row of positions for all may have become a row for each
    layouts = {}
    for position, layout in known.layouts.items():
        rows, rest = divmod(graph.shape(Edge(position, 0))[layout.dim], graph.examples)
        same_rows = rows == layout.rows
        if position in known.unproven and not (same_rows and graph.examples == known.examples):
            return None
        # Where each example's rows were seen to lie together, their number may change.
        together = known.shapes is None and layout.inner > 1
        if rest or not (same_rows or (together and rows)):
            return None
        layouts[position] = layout._replace(inner=rows // layout.outer)
    if _is_routed(graph, known.shared):
        return None
    if (known.silent or known.unproven) and _has_woken(known, graph):
        return None
    return BatchLayout(graph.examples, known.shared, known.suspects, layouts, silent=known.silent)


def _ones(graph: Graph, positions: set[int]) -> list[list[bool]]:
    return [[size == 1 for size in graph.shape(Edge(i, 0))] for i in sorted(positions)]


def _shapes(graph: Graph) -> list[tuple[int, ...]]:
    return [graph.shape(Edge(position, 0)) for position in range(len(graph.nodes))]


def _only_batch_differs(shapes: list[tuple[int, ...]], examples: int, graph: Graph) -> bool:
    """Rows of 2 words x 3 sentences number as many as of 3 x 2, but lie elsewhere."""
    return all(
        len(old) == len(new)
        and all(a == b or a * graph.examples == b * examples for a, b in zip(old, new, strict=True))
        for old, new in zip(shapes, _shapes(graph), strict=True)
        if old != new
    )


def _has_woken(known: BatchLayout, graph: Graph) -> bool:
    """Whether a gradient now reaches where none did, as when a zero-initialised layer has moved."""
    edges = [
        Edge(position, output)
        for position in (*known.silent, *known.unproven)
        for output in range(len(outputs_of(graph.nodes[position])))
    ]
    gradients = graph.backward(uneven_seeds(graph), list(map(graph.gradient_edge, edges)))
    for (position, _), gradient in zip(edges, gradients, strict=True):
        if gradient is not None and gradient.numel():
            sizes = row_sizes(gradient)
            if position in known.unproven:
                sizes = [sizes[known.layouts[position].dim].cpu()[known.unproven[position]]]
            if (sizes[0] != 0).any():
                return True
    return False


def _form(graph: Graph, roots: Sequence[nn.Module]) -> Hashable:
    """All about a graph that decides which rows meet, apart from the sizes."""
    settings = []
    for kind, node in zip(graph.kinds, graph.nodes, strict=True):
        if kind not in _settings_by_kind:
            # A setting that is a tensor has a raw twin.
            found = (x for x in _SETTINGS if has_saved(node, x) and not saves_tensor(node, x))
            _settings_by_kind[kind] = tuple(found)
        if names := _settings_by_kind[kind]:
            values = tuple(saved(node, name) for name in names)
            # Bounds along another dimension follow the length of a sequence, and cut no example.
            settings.append(
                values[:1] if kind.startswith(("Slice", "Select")) and values[0] != 0 else values
            )
    modes = tuple(layer.training for root in roots for layer in root.modules())
    return (*graph.kinds,), (*graph.inputs,), (*graph.leaves.values(),), (*settings,), modes


_SETTINGS = "dim", "dims", "dim0", "dim1", "shifts", "start", "end", "index", "split_sizes"
_settings_by_kind: dict[str, tuple[str, ...]] = {}
