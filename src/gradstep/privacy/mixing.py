"""Refuses a loss in which one example's rows reach another example's loss.

Such rows look, to autograd, just like a tensor that all examples share by right, such as a table of
positions. They differ in that data went into them. So we look, among the shared nodes, for one that
takes in a constant which could be the batch.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from gradstep.privacy import calls
from gradstep.privacy.stand_ins import saved_tensors
from gradstep.privacy.tape import Edge, Tape

# For each input of these nodes that may be data: the name that it is saved under, and the
# output's dimensions that come from it.
_DATA: dict[str, dict[int, tuple[str, tuple[int, ...]]]] = {
    "MmBackward0": {0: ("self", (0,)), 1: ("mat2", (1,))},
    "AddmmBackward0": {1: ("mat1", (0,)), 2: ("mat2", (1,))},
    "BmmBackward0": {0: ("self", (0, 1)), 1: ("mat2", (0, 2))},
    "MvBackward0": {0: ("self", (0,))},
    "ConvolutionBackward0": {0: ("input", (0,))},
    "NativeGroupNormBackward0": {0: ("input", (0,))},
}
_LOOKUPS = ("Embedding", "Index", "Gather", "Take", "NllLoss")
_COPYING = ("Expand", "Repeat")

Shapes = Mapping[int, tuple[int, ...]]


def refuse(
    tape: Tape, shared: Shapes, cleared: Shapes, roots: Sequence[nn.Module], names: Sequence[str]
) -> None:
    """`cleared` were shared in a graph of the same form, for a batch of maybe another size."""
    tensors = (x for root in roots for x in (*root.buffers(), *root.parameters()))
    own = {_storage(x) for x in tensors if not x.is_sparse}
    given = calls.rows_given(tape.operations())
    for position, shape in shared.items():
        if cleared.get(position) == shape:
            continue  # it has not grown with the batch
        if calls.saw_no_data(tape.nodes[position]):
            continue
        for size in (shape[dim] for dim in _dimensions_from_data(tape, position, own)):
            if size % tape.examples == 0 or size in given - {1}:
                name = names[min(tape.parameters_behind(position))]
                raise RuntimeError(
                    "the examples mix: an example's loss depends on other examples' rows of the "
                    f"output of {name} (shape {shape}), so clipping cannot bound its effect. Batch "
                    "statistics, contrastive losses and a mean over the batch do that. If that "
                    "output is not made from the batch, keep its input in a buffer of the model, "
                    f"or use a batch size that does not divide {size}."
                )


def _dimensions_from_data(tape: Tape, position: int, own: set[int]) -> Sequence[int]:
    """Those of a node's output that come from a constant which is no part of the model."""
    kind, node, inputs = tape.kinds[position], tape.nodes[position], tape.inputs[position]
    shape = tape.shape(Edge(position, 0))
    leading = () if shape[:1] == (1,) else range(min(len(shape), 2 if len(shape) > 2 else 1))
    if kind.startswith(_LOOKUPS):
        indices = getattr(node, "_saved_indices", ())
        tables = [
            x for x in ([indices] if isinstance(indices, Tensor) else indices) if x is not None
        ]
        are_fixed = all(_storage(x) in own or _are_positions(x) for x in tables)
        return () if tables and are_fixed and not any(map(_is_expanded, tables)) else leading
    if None not in inputs:
        return ()
    saved = dict(saved_tensors(node))
    if kind in _DATA:
        owned = {name for name, x in saved.items() if _storage(x) in own}
        foreign = (each for i, each in _DATA[kind].items() if inputs[i] is None)
        return [dim for name, dims in foreign if name not in owned for dim in dims]
    constants = [x for x in saved.values() if not x.requires_grad and x.dim()]
    if constants and all(_storage(x) in own for x in constants):
        return ()
    if kind.startswith("Cat") and len(shape) == 1:
        return ()  # a bias, padded with zeros
    # A masked or rescaled weight has its leading dimension from the weight. A class token or a
    # prompt has it from the batch, for which it was copied.
    for edge in filter(None, inputs):
        other = tape.shape(edge)
        is_copied = any(tape.kinds[i].startswith(_COPYING) for i in tape.behind(edge.position))
        if other[:1] == shape[:1] and len(other) >= len(shape) and not is_copied:
            return ()
    return leading


def _is_expanded(indices: Tensor) -> bool:
    return indices.dim() > 1 and len(indices) > 1 and indices.stride(0) == 0


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _are_positions(indices: Tensor) -> bool:
    """A count from 0, 1 or 2, or relative positions, which are constant along the diagonals."""
    indices = indices.squeeze()
    if indices.dim() == 1:
        return bool(indices[0] <= 2 and (indices.diff() == 1).all())
    is_square = indices.dim() == 2 and indices.shape[0] == indices.shape[1]
    return is_square and indices[1:, 1:].equal(indices[:-1, :-1]) and len(indices.unique()) > 1
