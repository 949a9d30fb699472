"""Measures which examples' losses depend on which rows of each tensor in a graph.

Each of a few backward passes takes about half of the losses, and no example's passes are a subset
of another's. So the passes in which a row's gradient is not zero name its one owner, or show that
it has several. A batch of 256 needs 11 passes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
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

Key = tuple[int, int, int]  # a node, its output, and a dimension of that


class Finding(NamedTuple):
    owners: dict[Edge, list[Tensor]]  # for each of the first two dimensions, of each index
    murky: set[int]  # the nodes where a NaN hid some rows


def probe(graph: Graph) -> Finding:
    watched = set(range(len(graph.nodes))) - graph.weights
    if not (finding := probe_some(graph, watched)).murky:
        return finding
    with finite_saved_tensors(graph):
        return probe_some(graph, watched)


def probe_some(graph: Graph, watched: Set[int]) -> Finding:
    examples, seeds = graph.examples, uneven_seeds(graph)
    passes = next(k for k in count(2) if math.comb(k, k // 2) >= examples)
    subsets = islice(combinations(range(passes), passes // 2), examples)
    codes = np.array([sum(1 << bit for bit in subset) for subset in subsets])
    seen: dict[Key, NDArray[np.int64]] = {}
    murky = set[int]()
    for bit in range(passes):
        taken = seeds * torch.from_numpy(codes >> bit & 1).to(seeds)
        for keys, sizes, ends in _look(graph, watched, row_sizes, taken):
            lit, is_nan = (sizes > 0).astype(np.int64) << bit, np.isnan(sizes)
            for key, (start, end) in zip(keys, pairwise(ends), strict=True):
                seen[key] = seen[key] | lit[start:end] if key in seen else lit[start:end]
            murky.update(
                keys[i][0] for i in np.searchsorted(ends[1:], np.flatnonzero(is_nan), "right")
            )
    owner = np.full(1 << passes, SEVERAL)
    owner[0], owner[codes] = NOBODY, np.arange(examples)
    owners: dict[Edge, list[Tensor]] = {}
    for (position, output, _), lit in seen.items():
        owners.setdefault(Edge(position, output), []).append(torch.from_numpy(owner[lit]))
    return Finding(owners, murky)


def surely_reached(graph: Graph, positions: Set[int]) -> set[int]:
    """Most of these nodes that get a gradient, from one pass."""
    found = _look(graph, positions, lambda g: [g.to_dense().sum().abs()[None]], uneven_seeds(graph))
    return {keys[i][0] for keys, sums, _ in found for i in np.flatnonzero(sums > 0)}


def _look(
    graph: Graph, positions: Set[int], measure: Callable[[Tensor], list[Tensor]], seeds: Tensor
) -> Iterator[tuple[list[Key], NDArray[Any], list[int]]]:
    """The vectors that `measure` makes of the gradients, end to end, in one wait for a device."""
    by_device: dict[torch.device, dict[Key, Tensor]] = defaultdict(dict)

    def note(position: int, gradients: Gradients) -> None:
        for output, gradient in enumerate(gradients):
            if gradient is not None and gradient.numel():
                for dim, vector in enumerate(measure(gradient)):
                    by_device[vector.device][position, output, dim] = vector

    graph.visit(positions, note, seeds)
    for found in by_device.values():
        ends = list(accumulate((x.shape[0] for x in found.values()), initial=0))
        yield list(found), upcast(torch.cat(list(found.values()))).cpu().numpy(), ends


def uneven_seeds(graph: Graph) -> Tensor:
    """Weights for the losses under which the gradients of two examples do not cancel."""
    steps = torch.arange(graph.examples, device=graph.losses.device, dtype=graph.losses.dtype)
    return 0.5 + (steps * 0.6180339887).frac() / 2


def row_sizes(gradient: Tensor) -> list[Tensor]:
    """The sum of magnitudes at each index of the first, and of the second dimension."""
    sizes = gradient.to_dense().abs()
    if sizes.dim() > 2:
        sizes = sizes.flatten(2).sum(2)
    return [sizes.reshape(-1)] if sizes.dim() < 2 else [sizes.sum(1), sizes.sum(0)]
