"""Whether the next batch's data could send rows to other examples than a probe saw them go to."""

from torch import Tensor, arange

from gradstep.privacy.probe import SEVERAL
from gradstep.privacy.tape import COPIES, RESHAPES, Edge, Tape

_BY_INDEX = (
    *("Index", "UnsafeIndex", "Gather", "Scatter", "MaskedSelect", "MaskedScatter", "Take", "Put"),
    *("Sort", "Topk", "PackPadded", "RepeatInterleave", "SegmentReduce", "Embedding", "Sparse"),
)
_VIEWS = COPIES | RESHAPES | {"TransposeBackward0", "PermuteBackward0", "TBackward0"}
_BROADCASTS = {f"{name}Backward0" for name in ("Add", "Sub", "Mul", "Div", "Where", "Expand")}
# For each input of a product, its dimension that is summed over.
_CONTRACTED = {
    "MmBackward0": {0: 1, 1: 0},
    "AddmmBackward0": {1: 1, 2: 0},
    "MvBackward0": {0: 1, 1: 0},
    "BmmBackward0": {1: 1},
}


def goes_by_index(tape: Tape, position: int) -> bool:
    kind, node, source = tape.kinds[position], tape.nodes[position], tape.inputs[position][:1]
    if not kind.startswith(_BY_INDEX):
        return False
    if kind.startswith("Embedding"):
        return source[0] is None or source[0].position not in tape.weights
    if kind == "GatherBackward0":  # picking each example's label
        rank = len(tape.shape(Edge(position, 0)))
        return rank < 2 or node._saved_dim not in (rank - 1, 2**64 - 1)
    first = node._saved_indices[0] if kind == "IndexBackward0" else None
    if first is not None and first.dim() == 1 and first.element_size() > 1:
        # x[arange(batch), last] picks within each example.
        return not first.equal(arange(len(first), device=first.device, dtype=first.dtype))
    return True


def goes_by_value(tape: Tape, position: int, owners: dict[Edge, list[Tensor]]) -> bool:
    """Whether only the values of a mask or a matrix keep the examples' rows apart here.

    `owners` has those of the node's inputs that are not shared.
    """
    kind, output = tape.kinds[position], tape.shape(Edge(position, 0))
    if kind in _VIEWS or "BatchNorm" in kind:  # instance norm runs as one row of many channels
        return False
    for index, edge in enumerate(tape.inputs[position]):
        if edge is None or edge not in owners:
            continue
        shape, owned = tape.shape(edge), [bool((x != SEVERAL).all()) for x in owners[edge]]
        if len(shape) > 1 and shape[0] == 1 and shape[1] != tape.examples:
            return True  # all examples are packed into one row
        if (dim := _CONTRACTED.get(kind, {}).get(index)) is not None:
            if owned[dim] and not any(owned[:dim] + owned[dim + 1 :]):
                return True
        elif kind in _BROADCASTS and len(shape) < len(output):
            return True
    return False
