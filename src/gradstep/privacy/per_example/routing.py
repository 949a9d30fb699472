"""Whether the next batch's data could send rows to other examples than a probe saw them go to."""

from collections.abc import Iterator, Mapping

from torch import Tensor, arange

from gradstep.compat.internals import saved
from gradstep.privacy.per_example.graph import COPIES, PERMUTATIONS, RESHAPES, Edge, Graph, signed
from gradstep.privacy.per_example.probe import NOBODY, SEVERAL
from gradstep.privacy.per_example.row_layout import Layout, fitting, tells_apart

_BY_INDEX = (
    *("Index", "UnsafeIndex", "Gather", "Scatter", "MaskedSelect", "MaskedScatter", "Take", "Put"),
    *("Sort", "Topk", "PackPadded", "RepeatInterleave", "SegmentReduce", "Embedding", "Sparse"),
    "GroupedMm",
)
_LOOKUPS = {f"{name}Backward0" for name in ("Embedding", "EmbeddingBag", "Index", "IndexSelect")}
_PICKING = "CopySlices", "Slice", "Select", "GatherBackward", "IndexBackward"
_VIEWS = COPIES | RESHAPES | PERMUTATIONS
# These regroup rows too, but only by their sizes and by settings that are part of a graph's form.
_STATIC = ("Cat", "Stack", "Split", "UnsafeSplit", "Slice", "Repeat", "AsStrided")
_BROADCASTS = {f"{name}Backward0" for name in ("Add", "Sub", "Mul", "Div", "Where", "Expand")}
# For each input of a product, its dimension that is summed over.
_CONTRACTED = {
    "MmBackward0": {0: 1, 1: 0},
    "AddmmBackward0": {1: 1, 2: 0},
    "MvBackward0": {0: 1, 1: 0},
    "BmmBackward0": {1: 1},
}


def going_by_index(graph: Graph) -> Iterator[int]:
    kinds = {kind for kind in set(graph.kinds) if kind.startswith(_BY_INDEX)}
    positions = (i for i, kind in enumerate(graph.kinds) if kind in kinds) if kinds else ()
    return (position for position in positions if _goes_by_index(graph, position))


def _goes_by_index(graph: Graph, position: int) -> bool:
    kind, node = graph.kinds[position], graph.nodes[position]
    source, *others = graph.inputs[position]
    if kind in _LOOKUPS and source and source.position in graph.weights and not any(others):
        return False  # it reads rows of a table, and not those of examples
    if kind == "GatherBackward0":  # picking each example's label
        rank = len(graph.shape(Edge(position, 0)))
        return rank < 2 or signed(saved(node, "dim")) % rank != rank - 1
    first = saved(node, "indices")[0] if kind == "IndexBackward0" else None
    if first is not None and first.dim() == 1 and first.element_size() > 1:
        # x[arange(batch), last] picks within each example.
        return not first.equal(arange(len(first), device=first.device, dtype=first.dtype))
    return True


def goes_by_value(graph: Graph, position: int, owners: Mapping[Edge, list[Tensor]]) -> bool:
    """Whether only the values of a mask or a matrix keep the examples' rows apart here.

    `owners` has those of the node's output, and of its inputs that are not shared.
    """
    kind, output = graph.kinds[position], Edge(position, 0)
    if kind in _VIEWS or "BatchNorm" in kind:  # instance norm runs as one row of many channels
        return False
    after = _layouts(owners.get(output, []), graph.examples)
    if len(after) > 1:
        return True  # a matrix of pairs of examples, of which only the diagonal counted this time
    for index, edge in enumerate(graph.inputs[position]):
        if edge is None or edge not in owners:
            continue
        if kind.startswith(_PICKING) and _picks_examples(graph, position, index, owners):
            return True
        shape, owned = graph.shape(edge), [bool((x != SEVERAL).all()) for x in owners[edge]]
        if len(shape) > 1 and shape[0] == 1 and shape[1] != graph.examples:
            return True  # all examples are packed into one row
        dim = _CONTRACTED.get(kind, {}).get(index)
        if dim is not None and owned[dim] and sum(owned) == 1:
            return True
        added = len(graph.shape(output)) - len(shape)
        if kind in _BROADCASTS and added:
            return True
        is_reached = (owners[edge][0] != NOBODY).any()
        if after and is_reached and any(owned) and not kind.startswith(_STATIC):
            before = _layouts(owners[edge], graph.examples)
            if not any(_keeps_rows(kind, each, after[0]) for each in before):
                return True
    return False


def _picks_examples(
    graph: Graph, position: int, index: int, owners: Mapping[Edge, list[Tensor]]
) -> bool:
    """Whether indices or bounds that are no part of a graph's form choose among examples' rows."""
    kind, edge = graph.kinds[position], graph.inputs[position][index]
    assert edge is not None
    before, rank = _layouts(owners[edge], graph.examples), len(graph.shape(edge))
    if (
        kind == "CopySlices"
    ):  # a write to a view, which may be by a mask that autograd does not show
        return index > 0 and any(layout.rows > 1 for layout in before)
    if kind.startswith(("Slice", "Select")):
        dim = signed(saved(graph.nodes[position], "dim"))
        return dim != 0 and (not before or any(layout.dim == dim % rank for layout in before))
    # `going_by_index` lets these pass as picking within each example, so that is what they must do.
    left_alone = range(rank - 1 if kind == "GatherBackward0" else 1)
    after = _layouts(owners.get(Edge(position, 0), []), graph.examples)
    return not all(any(x.dim in left_alone for x in layouts) for layouts in (before, after))


def _layouts(owners: list[Tensor], examples: int) -> list[Layout]:
    """One for each dimension along which the examples lie."""
    by_dim = {layout.dim: layout for layout in fitting(owners, examples)}
    return [layout for dim, layout in by_dim.items() if tells_apart(owners[dim])]


def _keeps_rows(kind: str, before: Layout, after: Layout) -> bool:
    """A node that pools rows may be told which are whose, and equal shares be mere chance."""
    if kind == "CopySlices":  # a write to a view, of which autograd shows the flatter base
        return before.rows <= after.rows
    return before.rows == after.rows and (kind not in _BROADCASTS or before.dim == after.dim)
