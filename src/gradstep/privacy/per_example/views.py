"""Takes a term from a shared tensor towards its parameter, as far as that needs no autograd."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from gradstep.compat.internals import saved
from gradstep.privacy.per_example.composite import View, placed
from gradstep.privacy.per_example.gradients import Dense, ExampleGradients, Lookup, Outer
from gradstep.privacy.per_example.graph import COPIES, PERMUTATIONS, RESHAPES, Edge, Graph, signed
from gradstep.privacy.per_example.lookups import GATHERS, rows_read

Step = Callable[[ExampleGradients], ExampleGradients]
Shape = tuple[int, ...]
Move = tuple[str, tuple[Any, ...]]  # a method of tensors that returns a view, and its arguments

_SPLITS = {"SplitBackward0", "SplitWithSizesBackward0", "UnbindBackward0"}
_VIEWS = RESHAPES | PERMUTATIONS | _SPLITS | {"SelectBackward0", "SliceBackward0"}


def follow(graph: Graph, edge: Edge) -> tuple[list[Step], int | Edge]:
    """The steps, and where they end: at a parameter's index, or at a tensor that is computed."""
    steps: list[Step] = []
    moves: list[Move] = []
    while edge.position not in graph.leaves:
        kind, node = graph.kinds[edge.position], graph.nodes[edge.position]
        source, *others = filter(None, graph.inputs[edge.position])
        if others or not (edge.position in graph.weights or graph.is_real(source)):
            break
        if kind in _VIEWS:
            moves.append(_move(graph, kind, node, edge))
        elif kind not in COPIES:
            if (step := _step(graph, kind, node, edge, source)) is None:
                break
            steps += [*_placings(graph.shape(edge), tuple(moves)), step]
            moves.clear()
        edge = source
    steps += _placings(graph.shape(edge), tuple(moves)) if moves else ()
    return steps, graph.leaves.get(edge.position, edge)


def _move(graph: Graph, kind: str, node: Any, edge: Edge) -> Move:
    if kind == "TBackward0":
        return "t", ()
    if kind in RESHAPES:
        return "view", (graph.shape(edge),)
    if kind == "PermuteBackward0":
        return "permute", (tuple(map(signed, saved(node, "dims"))),)
    if kind == "TransposeBackward0":
        return "transpose", (signed(saved(node, "dim0")), signed(saved(node, "dim1")))
    dim = signed(saved(node, "dim"))
    if kind == "UnbindBackward0":
        return "select", (dim, edge.output)
    if kind == "SelectBackward0":
        return "select", (dim, signed(saved(node, "index")))
    if kind == "SliceBackward0":
        start, end, step = (signed(saved(node, name)) for name in ("start", "end", "step"))
        return "cut", (dim, start, end, step)
    start = sum(graph.shape(Edge(edge.position, i))[dim] for i in range(edge.output))
    return "narrow", (dim, start, graph.shape(edge)[dim])


@lru_cache(maxsize=4096)
def _placings(shape: Shape, moves: tuple[Move, ...]) -> tuple[Step, ...]:
    """Plays the moves, which are listed last first, on a tensor with no data."""
    steps, x = [], torch.empty(shape, device="meta")
    for name, arguments in reversed(moves):
        try:
            x = (
                torch.ops.aten.slice(x, *arguments)
                if name == "cut"
                else getattr(x, name)(*arguments)
            )
        except RuntimeError:  # a reshape that follows a copy
            steps.append(_placing(x, shape))
            shape = arguments[0]
            x = torch.empty(shape, device="meta")
    return _placing(x, shape), *reversed(steps)


def _placing(x: Tensor, shape: Shape) -> Step:
    view = View(tuple(x.shape), x.stride(), int(x.storage_offset()))
    if len(shape) == 2 and view == View(shape[::-1], (1, shape[1]), 0):  # a linear layer's
        return lambda term: (
            term.transposed()
            if type(term) is Outer and term.shape == view.shape
            else placed(view, shape, term)
        )
    return partial(placed, view, shape)


def _step(graph: Graph, kind: str, node: Any, edge: Edge, source: Edge) -> Step | None:
    """Through a node that reads a table, or only adds or masks with constants."""
    shape, is_first = graph.shape(source), graph.inputs[edge.position][0] is not None
    if kind in GATHERS:
        found = rows_read(node, shape)
        return found and partial(_look_up, *found)
    if shape != graph.shape(edge):
        return None
    if kind == "AddBackward0" and (is_first or saved(node, "alpha") == 1):
        return lambda term: term
    if kind == "WhereBackward0":
        condition = saved(node, "condition")
        return partial(_mask, ~condition if is_first else condition, shape)
    return None


def _look_up(
    indices: Tensor, lookup: Callable[[Tensor, Tensor], Lookup], term: ExampleGradients
) -> ExampleGradients:
    """A table of positions, of which every example reads the same rows."""
    found = lookup(indices.flatten().expand(term.count, -1), term.examples(0, term.count))
    # A relative bias reads a few rows many times over.
    return Dense(found.examples(0, term.count)) if found.shape[0] < indices.numel() else found


def _mask(hidden: Tensor, shape: Shape, term: ExampleGradients) -> ExampleGradients:
    return Dense(term.examples(0, term.count).reshape(term.count, *shape).masked_fill(hidden, 0))
