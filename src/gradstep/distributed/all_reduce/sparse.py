"""Sparse gradients, which travel after a step's trailer, as the rows that they store."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradstep.distributed.all_reduce.partition import ShardSpec
from gradstep.distributed.ranks import Ranks, SharedError
from gradstep.kernels.element import working_dtype
from gradstep.kernels.sparse import from_parts, summed

_DIMENSIONS = 128  # more than a tensor has


class SparseTerms:
    """What this rank has kept out of the buckets in one step, by row."""

    def __init__(self, ranks: Ranks, parameters: Sequence[Tensor], names: Sequence[str]) -> None:
        self._ranks, self._parameters, self._names = ranks, parameters, names
        self._own: dict[int, Tensor] = {}

    def add(self, row: int, gradient: Tensor, factor: float) -> None:
        parameter = self._parameters[row]
        term = summed(gradient, self._names[row]).to(
            parameter.device, working_dtype(parameter.dtype)
        )
        term = term if factor == 1 else term * factor
        self._own[row] = (self._own[row] + term if row in self._own else term).coalesce()

    def sizes(self) -> Mapping[int, int]:
        """For the trailer: the counts of entries and of sparse dimensions, in one number."""
        return {row: len(x.values()) * _DIMENSIONS + x.sparse_dim() for row, x in self._own.items()}

    def total(self, row: int, sizes: Sequence[int]) -> Tensor:
        """The sum over the ranks, which all call this with all of their `sizes` for that row."""
        parameter, counts = self._parameters[row], [size // _DIMENSIONS for size in sizes]
        dimensions, *others = {size % _DIMENSIONS for size in sizes if size}
        if others:
            raise SharedError(f"the ranks' gradients of {self._names[row]} differ in sparse_dim")
        room = max(1, *counts)
        indices = parameter.new_zeros(room, dimensions, dtype=torch.int64)
        values = parameter.new_zeros(
            room, *parameter.shape[dimensions:], dtype=working_dtype(parameter.dtype)
        )
        if (own := self._own.pop(row, None)) is not None:
            count = counts[self._ranks.rank]
            indices[:count], values[:count] = own.indices().T, own.values()
        indices, values = (
            torch.cat(
                [x[:count] for x, count in zip(self._ranks.gather(part), counts, strict=True)]
            )
            for part in (indices, values)
        )
        return from_parts(indices.T.contiguous(), values, parameter.shape).coalesce()


def gather_stored(ranks: Ranks, weight: Tensor, indices: Tensor, spec: ShardSpec) -> None:
    """Gives `weight` its owners' values at the `indices` of a sparse gradient."""
    dimensions, count = indices.shape
    if not count:
        return
    everyone = ranks.gather(weight[*indices])
    if spec.owner is not None:
        weight[*indices] = everyone[spec.owner]
    elif spec.dim < dimensions:
        owners = torch.bucketize(indices[spec.dim], indices.new_tensor(spec.bounds[1:]), right=True)
        weight[*indices] = everyone[owners, torch.arange(count, device=indices.device)]
    else:
        within = spec._replace(dim=spec.dim - dimensions + 1)
        pieces = [within.piece(values, rank) for rank, values in enumerate(everyone)]
        weight[*indices] = torch.cat(pieces, within.dim)
