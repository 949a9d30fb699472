"""Measures which examples' losses depend on which rows of each tensor in a graph.

Each of a few backward passes takes about half of the losses, and no example's passes are a subset
of another's. So the passes in which a row's gradient is not zero name its one owner, or show that
it has several. A batch of 256 needs 11 passes.
"""

import math
from collections.abc import Set
from itertools import accumulate, combinations, count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels.element import upcast
from gradstep.privacy.per_example.graph import Edge, Gradients, Graph
from gradstep.privacy.per_example.stand_ins import finite_saved_tensors

NOBODY, SEVERAL = -1, -2


class Finding(NamedTuple):
    owners: dict[Edge, list[Tensor]]  # for each of the first two dimensions, of each index
    murky: set[int]  # the nodes where a NaN hid some rows
    reached: set[int]  # those that were not watched, but are known to get a gradient


def probe(graph: Graph) -> Finding:
    watched = set(range(len(graph.nodes))) - graph.weights
    if not (finding := probe_some(graph, watched)).murky:
        return finding
    with finite_saved_tensors(graph):
        return probe_some(graph, watched)


def probe_some(graph: Graph, watched: Set[int]) -> Finding:
    """Follows every other node only until it has had a gradient."""
    examples, seeds = graph.examples, uneven_seeds(graph)
    passes = next(k for k in count(2) if math.comb(k, k // 2) >= examples)
    subsets = islice(combinations(range(passes), passes // 2), examples)
    codes = np.array([sum(1 << bit for bit in subset) for subset in subsets])
    pending = set(range(len(graph.nodes))) - graph.weights
    seen: dict[tuple[Edge, int], NDArray[np.int64]] = {}
    murky, reached = set[int](), set[int]()
    sizes: dict[tuple[Edge, int], Tensor] = {}

    def note(position: int, gradients: Gradients) -> None:
        for output, gradient in enumerate(gradients):
            if gradient is not None and gradient.numel():
                each = row_sizes(gradient) if position in watched else [_is_lit(gradient)]
                sizes.update(((Edge(position, output), dim), x) for dim, x in enumerate(each))

    for bit in range(passes):
        graph.visit(pending, note, seeds * torch.from_numpy(codes >> bit & 1).to(seeds))
        for (edge, dim), values in _on_the_host(sizes).items():
            if edge.position in watched:
                seen[edge, dim] = seen.get((edge, dim), 0) | (values > 0).astype(np.int64) << bit
                murky.update([edge.position] if np.isnan(values).any() else [])
            elif values[0]:
                reached.add(edge.position)
        sizes.clear()
        pending -= reached
    owner = np.full(1 << passes, SEVERAL)
    owner[0], owner[codes] = NOBODY, np.arange(examples)
    owners: dict[Edge, list[Tensor]] = {}
    for (edge, _), lit in seen.items():
        owners.setdefault(edge, []).append(torch.from_numpy(owner[lit]))
    return Finding(owners, murky, reached)


def _on_the_host(sizes: dict[tuple[Edge, int], Tensor]) -> dict[tuple[Edge, int], NDArray[Any]]:
    """With one wait for each device."""
    found: dict[tuple[Edge, int], NDArray[Any]] = {}
    for device in {x.device for x in sizes.values()}:
        some = {key: x for key, x in sizes.items() if x.device == device}
        flat = upcast(torch.cat(list(some.values()))).cpu().numpy()
        ends = accumulate(map(len, some.values()), initial=0)
        found |= {key: flat[a:b] for key, (a, b) in zip(some, pairwise(ends), strict=True)}
    return found


def _is_lit(gradient: Tensor) -> Tensor:
    return gradient.to_dense().any()[None]


def uneven_seeds(graph: Graph) -> Tensor:
    """Weights for the losses under which the gradients of two examples do not cancel."""
    steps = torch.arange(graph.examples, device=graph.losses.device, dtype=graph.losses.dtype)
    return 0.5 + (steps * 0.6180339887).frac() / 2


def row_sizes(gradient: Tensor) -> list[Tensor]:
    """The sum of magnitudes at each index of the first, and of the second dimension."""
    sizes = torch.atleast_1d(gradient.to_dense()).abs()
    if sizes.dim() > 2:
        sizes = sizes.flatten(2).sum(2)
    return [sizes] if sizes.dim() == 1 else [sizes.sum(1), sizes.sum(0)]
