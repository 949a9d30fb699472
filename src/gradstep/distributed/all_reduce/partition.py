"""Which rank updates which part of each parameter, under `shard=True`."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gradstep.distributed.ranks import Ranks
from gradstep.kernels.measurement import join_shards
from gradstep.step import packing
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.sharding import Joiner, Sharding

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
        narrow = tensor.narrow_copy if tensor.is_sparse else tensor.narrow
        return narrow(self.dim, start, stop - start)


class Partition(Sharding):
    """Large tensors are cut evenly. Small ones go whole to the rank that has least.

    So do those that a rule needs whole, the largest first.
    A parameter keeps its owners while it keeps its shape, so state never has to move.
    """

    is_sharded = True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks.size)
        self._ranks = ranks
        self.specs: dict[Tensor, ShardSpec] = {}
        self._indivisible: Collection[Tensor] = ()
        self.owes_statistics = False  # whether the other ranks will wait for ours, in pass 1
        # Frozen parameters have no state, so they must not count against those that do.
        self._loads = {trainable: [0] * ranks.size for trainable in (True, False)}

    def local(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        self.admit([] if self.knows(parameter) else [parameter])
        return self.specs[parameter].piece(tensor.detach(), self._ranks.rank)

    def statistics_joiner(self, parameters: Sequence[Tensor]) -> Joiner:
        ranks = self._ranks
        # The same on every rank, whichever of the rows it owns.
        device = ranks.gpu if any(p.is_cuda for p in parameters) else "cpu"

        def join(rows: Tensor) -> Tensor:
            rows, self.owes_statistics = rows.to(device), False
            return join_shards(ranks.gather(rows))

        return join

    def call_off(self, parameters: Sequence[Tensor]) -> None:
        """Has the other ranks skip a step whose pass 1 has failed here."""
        if self.owes_statistics:
            rows = torch.full((len(parameters), 3), math.nan, dtype=torch.float64, device="cpu")
            self.statistics_joiner(parameters)(rows)

    def knows(self, parameter: Tensor) -> bool:
        return parameter in self.specs and self.specs[parameter].shape == parameter.shape

    def must_be_whole(self, parameter: Tensor, group: GroupSpec) -> bool:
        """A tensor function needs all of its tensor, and 8-bit state all of each block."""
        if group.trace().calls:
            return True
        return bool(packing.wanted(group, parameter)) and not (
            packing.can_be_cut(parameter) and self._has_enough_rows(parameter)
        )

    def keep_whole(self, names: Mapping[Tensor, str]) -> None:
        """Comes before `admit`. A parameter that is already cut cannot be joined again."""
        for parameter, name in names.items():
            if self.knows(parameter) and self.specs[parameter].owner is None:
                raise RuntimeError(
                    f"the rule of {name} now needs the whole tensor, which shard=True has cut. "
                    "Build a new optimizer with the new settings, and load this one's state."
                )
        self._indivisible = names.keys()

    def admit(self, parameters: Sequence[Tensor]) -> None:
        for kind, loads in self._loads.items():
            new = [p for p in parameters if p.requires_grad == kind and not self.knows(p)]
            # No whole tensor unbalances the ranks by more than a sixteenth of a share.
            small = min(_ALWAYS_CUT, sum(map(Tensor.numel, new)) / (16 * self.replicas))
            whole = [p for p in new if p in self._indivisible]
            for parameter in sorted(whole, key=Tensor.numel, reverse=True):
                self.specs[parameter] = self._deal(parameter, loads, is_whole=True)
            new = [p for p in new if p not in self._indivisible]
            for parameter in sorted(new, key=lambda p: p.numel() <= small):
                self.specs[parameter] = self._deal(parameter, loads, parameter.numel() <= small)

    def _has_enough_rows(self, parameter: Tensor) -> bool:
        """Too few would divide badly."""
        return len(parameter) >= 4 * self.replicas

    def _deal(self, parameter: Tensor, loads: list[int], is_whole: bool) -> ShardSpec:
        shape, ranks = parameter.shape, self.replicas
        if is_whole or parameter.numel() < 2:
            owner = loads.index(min(loads))
            loads[owner] += parameter.numel()
            return ShardSpec(tuple(shape), owner)
        # Rows lie together in memory, which the fused kernels need.
        dim = 0 if self._has_enough_rows(parameter) else shape.index(max(shape))
        bounds = tuple(shape[dim] * rank // ranks for rank in range(ranks + 1))
        for rank, (start, stop) in enumerate(pairwise(bounds)):
            loads[rank] += parameter.numel() // shape[dim] * (stop - start)
        return ShardSpec(tuple(shape), None, dim, bounds)
