"""Measures which examples' losses depend on which rows of each tensor in a graph.

Each of a few backward passes takes about half of the losses, and no example's passes are a subset
of another's. So the passes in which a row's gradient is not zero name its one owner, or show that
it has several. A batch of 256 needs 11 passes.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import combinations, count, islice
from typing import NamedTuple

import torch
from torch import Tensor

from gradstep.privacy.per_example.graph import Edge, Graph
from gradstep.privacy.per_example.stand_ins import finite_saved_tensors

NOBODY, SEVERAL = -1, -2


class Finding(NamedTuple):
    owners: dict[Edge, list[Tensor]]  # for each of the first two dimensions, of each index
    murky: set[int]  # the nodes where a NaN hid some rows


def probe(graph: Graph) -> Finding:
    examples, device = graph.examples, graph.losses.device
    passes = next(k for k in count(2) if math.comb(k, k // 2) >= examples)
    subsets = islice(combinations(range(passes), passes // 2), examples)
    codes = torch.tensor([sum(1 << bit for bit in subset) for subset in subsets], device="cpu")
    seen: dict[Edge, list[Tensor]] = {}
    murky: set[int] = set()

    def note(position: int, gradients: Sequence[Tensor | None]) -> None:
        for output, gradient in enumerate(gradients):
            if gradient is not None and gradient.numel():
                sizes = row_sizes(gradient)
                if sizes[0].isnan().any():
                    murky.add(position)
                lit = [(size > 0).long() << bit for size in sizes]
                before = seen.get(Edge(position, output), lit)
                seen[Edge(position, output)] = [a | b for a, b in zip(lit, before, strict=True)]

    parameters = list(graph.parameters.values())
    of_no_example = graph.backward(torch.zeros_like(graph.losses), parameters)
    is_spoiled = any(g is not None and g.to_dense().isnan().any() for g in of_no_example)
    del of_no_example
    hooks = [
        node.register_prehook(partial(note, position))
        for position, node in enumerate(graph.nodes)
        if position not in graph.weights
    ]
    try:
        with finite_saved_tensors(graph) if is_spoiled else nullcontext():
            for bit in range(passes):
                taken = (codes >> bit & 1).to(device)
                graph.backward(uneven_seeds(graph) * taken, parameters)
    finally:
        for hook in hooks:
            hook.remove()
    owner = codes.new_full((1 << passes,), SEVERAL)
    owner[0], owner[codes] = NOBODY, torch.arange(examples, device="cpu")
    return Finding({edge: [owner[x] for x in lit] for edge, lit in seen.items()}, murky)


def uneven_seeds(graph: Graph) -> Tensor:
    """Weights for the losses under which the gradients of two examples do not cancel."""
    steps = torch.arange(graph.examples, device=graph.losses.device, dtype=graph.losses.dtype)
    return 0.5 + (steps * 0.6180339887).frac() / 2


def row_sizes(gradient: Tensor) -> list[Tensor]:
    """The sum of magnitudes at each index of the first, and of the second dimension."""
    sizes = torch.atleast_1d(gradient.to_dense()).abs()
    if sizes.dim() > 2:
        sizes = sizes.flatten(2).sum(2)
    return [sizes.cpu()] if sizes.dim() == 1 else [sizes.sum(1).cpu(), sizes.sum(0).cpu()]
