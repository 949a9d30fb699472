"""Which rank updates which part of each parameter, under `shard=True`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

_ALWAYS_CUT = 2**16  # elements


class ShardSpec(NamedTuple):
    """Rank r has `bounds[r]:bounds[r + 1]` along `dim`, unless one `owner` has the whole."""

    shape: tuple[int, ...]
    owner: int | None
    dim: int = 0
    bounds: tuple[int, ...] = ()

    def involves(self, rank: int) -> bool:
        return self.owner in (None, rank)

    def piece(self, tensor: Tensor, rank: int) -> Tensor:
        if self.owner is not None:
            return tensor if self.owner == rank else tensor.new_empty(0)
        start, stop = self.bounds[rank : rank + 2]
        return tensor.narrow(self.dim, start, stop - start)


class Partition:
    """Large tensors are cut evenly. Small ones go whole to the rank that has least.

    A parameter keeps its owners while it keeps its shape, so state never has to move.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.specs: dict[Tensor, ShardSpec] = {}
        # Frozen parameters have no state, so they must not count against those that do.
        self._loads = {trainable: [0] * ranks for trainable in (True, False)}

    def knows(self, parameter: Tensor) -> bool:
        return parameter in self.specs and self.specs[parameter].shape == parameter.shape

    def admit(self, parameters: Sequence[Tensor], trainable: Sequence[bool]) -> None:
        for kind, loads in self._loads.items():
            pairs = zip(parameters, trainable, strict=True)
            new = [p for p, flag in pairs if flag == kind and not self.knows(p)]
            # No whole tensor unbalances the ranks by more than a sixteenth of a share.
            small = min(_ALWAYS_CUT, sum(map(Tensor.numel, new)) / (16 * self._ranks))
            for parameter in sorted(new, key=lambda p: p.numel() <= small):
                self.specs[parameter] = self._deal(parameter, loads, parameter.numel() <= small)

    def _deal(self, parameter: Tensor, loads: list[int], is_small: bool) -> ShardSpec:
        shape, ranks = parameter.shape, self._ranks
        if is_small or parameter.numel() < 2:
            owner = loads.index(min(loads))
            loads[owner] += parameter.numel()
            return ShardSpec(tuple(shape), owner)
        # Rows lie together in memory, which the fused kernels need. Too few would divide badly.
        dim = 0 if shape[0] >= 4 * ranks else shape.index(max(shape))
        bounds = tuple(shape[dim] * rank // ranks for rank in range(ranks + 1))
        for rank, (start, stop) in enumerate(pairwise(bounds)):
            loads[rank] += parameter.numel() // shape[dim] * (stop - start)
        return ShardSpec(tuple(shape), None, dim, bounds)
