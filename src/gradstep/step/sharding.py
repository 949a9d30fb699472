"""Which part of each parameter this process updates."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.compat import dtensor
from gradstep.kernels.batches import Team
from gradstep.kernels.measurement import join_shards

Joiner = Callable[[Tensor], Tensor]


class Sharding:
    """All of it, or of a DTensor its local shard. `gs.AllReduce(shard=True)` has a subclass."""

    is_sharded = False  # whether `local` gives parts
    team: Team | None = None  # the ranks that hold the same tensors, to share costly work with

    def __init__(self, replicas: int = 1) -> None:
        self.replicas = replicas  # whose gradients make one update

    def local(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        """The part of `tensor`, which is shaped like `parameter`, that this process updates."""
        return tensor

    def statistics_joiner(self, parameters: Sequence[Any]) -> Joiner | None:
        """A function that turns statistics of local shards into those of whole tensors."""
        rows: dict[tuple[int, Any], list[int]] = defaultdict(list)
        for i, parameter in enumerate(parameters):
            if dtensor.is_sharded(parameter):
                for axis, placement in enumerate(parameter.placements):
                    if not placement.is_replicate():
                        rows[axis, parameter.device_mesh].append(i)
        if not dtensor.any_sharded(parameters):
            return None

        @cache
        def selections(device: torch.device) -> list[Tensor]:
            """Indexing with a list would copy it to a GPU at every step, and wait for that."""
            return [torch.tensor(indices, device=device) for indices in rows.values()]

        def reduce(statistics: Tensor) -> Tensor:
            for (axis, mesh), indices in zip(rows, selections(statistics.device), strict=True):
                mine = statistics.index_select(0, indices).to(mesh.device_type)
                # Gathering, unlike a reduction, gives every rank the same bits and keeps a NaN.
                shards = [torch.empty_like(mine) for _ in range(mesh.size(axis))]
                dist.all_gather(shards, mine, group=mesh.get_group(axis))
                whole = join_shards(torch.stack(shards).to(statistics.device))
                statistics.index_copy_(0, indices, whole)
            return statistics

        return reduce
