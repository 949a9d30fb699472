"""Refuses a loss in which one example's rows reach another example's loss.

Such rows look, to autograd, just like a tensor that all examples share by right, such as a table of
positions. They differ in that data went into them. So we look, among the shared nodes, for one that
takes in a constant which could be the batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gradstep.privacy.tape import Edge, Tape

# For these nodes: which input is the data, and under which name it is saved.
_DATA = {"AddmmBackward0": (1, "mat1"), "MmBackward0": (0, "self"), "MvBackward0": (0, "self")}
_DATA |= dict.fromkeys(
    ("ConvolutionBackward0", "NativeLayerNormBackward0", "NativeGroupNormBackward0"), (0, "input")
)
_LOOKUPS = ("Embedding", "Index", "Gather", "Take", "NllLoss")


def refuse(
    tape: Tape,
    shared: Mapping[int, tuple[int, ...]],
    earlier: Any,
    roots: Sequence[nn.Module],
    names: Sequence[str],
) -> None:
    """`earlier` is what a graph of the same form showed, for a batch of maybe another size."""
    own = {
        tensor.untyped_storage().data_ptr()
        for root in roots
        for tensor in (*root.buffers(), *root.parameters())
        if not tensor.is_sparse
    }
    for position, shape in shared.items():
        if earlier is not None and earlier.shared.get(position) == shape:
            continue  # it was cleared before, and has not grown with the batch
        if _could_be_batch(shape, tape.examples) and _takes_data(tape, position, own):
            name = names[min(tape.parameters_behind(position))]
            raise RuntimeError(
                f"the examples mix: an example's loss depends on other examples' rows of the "
                f"output of {name} (shape {shape}), so clipping cannot bound its effect. Batch "
                "statistics, contrastive losses and a mean over the batch do that. If that output "
                f"does not come from the batch, use a batch size that does not divide {shape[0]}."
            )


def _could_be_batch(shape: tuple[int, ...], examples: int) -> bool:
    leading = shape[: 2 if len(shape) > 2 else 1]
    return shape[:1] != (1,) and any(size % examples == 0 for size in leading)


def _takes_data(tape: Tape, position: int, own: set[int]) -> bool:
    kind, node, inputs = tape.kinds[position], tape.nodes[position], tape.inputs[position]
    if kind in _DATA:
        index, saved_as = _DATA[kind]
        if inputs[index] is not None:
            return False
        data = getattr(node, f"_saved_{saved_as}")
        return data is None or data.untyped_storage().data_ptr() not in own
    if kind.startswith(_LOOKUPS):
        indices = getattr(node, "_saved_indices", ())
        return not any(
            x is not None and (x.untyped_storage().data_ptr() in own or _are_positions(x))
            for x in ([indices] if isinstance(indices, Tensor) else indices)
        )
    # A masked or rescaled weight has its leading dimension from the weight, not from a batch.
    shape = tape.shape(Edge(position, 0))
    given = [tape.shape(edge) for edge in inputs if edge]
    return None in inputs and not any(x[:1] == shape[:1] and len(x) >= len(shape) for x in given)


def _are_positions(indices: Tensor) -> bool:
    """Consecutive numbers, or a table of relative positions, which is constant along diagonals."""
    indices = indices.squeeze()
    if indices.dim() == 1:
        return bool((indices.diff() == 1).all())
    is_square = indices.dim() == 2 and indices.shape[0] == indices.shape[1]
    return is_square and indices[1:, 1:].equal(indices[:-1, :-1]) and len(indices.unique()) > 1
