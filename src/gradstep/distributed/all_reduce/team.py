"""Ranks that all hold the whole state, and divide a rule's costly tensor functions among them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.distributed.all_reduce.shared_memory import NoSharedMemory, shared_buffers
from gradstep.distributed.header import Header, agree
from gradstep.distributed.ranks import Ranks, digest


class RankTeam:
    def __init__(self, ranks: Ranks, shares_memory: bool) -> None:
        self._ranks, self.rank, self.size = ranks, ranks.rank, ranks.size
        self.rounds_alike, self._shares_memory = True, shares_memory
        self._rooms: dict[torch.dtype, list[Tensor]] = {}  # each rank's, in shared memory

    def compare_machines(self, parameters: Sequence[Tensor]) -> None:
        """torch's sums and products depend on the processor, and on the number of threads."""
        own = digest(sorted(map(_processor, {p.device for p in parameters})))
        self.rounds_alike = all(theirs == own for (theirs,) in self._ranks.gather_numbers([own]))

    def share(self, results: Sequence[tuple[Tensor, int]]) -> None:
        # A rank that has failed sends its error in the place of this header.
        layout = digest([(len(tensor), rank) for tensor, rank in results])
        agree(self._ranks, Header(digest("share"), layout=layout))
        if self._shares_memory and all(tensor.is_cpu for tensor, _ in results):
            try:
                return self._copy(results)
            except NoSharedMemory:
                self._shares_memory = False
        self._broadcast(results)

    def _copy(self, results: Sequence[tuple[Tensor, int]]) -> None:
        """The header has shown that all ranks have read what their rooms held before."""
        own: list[tuple[Tensor, Tensor]] = []
        theirs: list[tuple[Tensor, Tensor]] = []
        for dtype in dict.fromkeys(tensor.dtype for tensor, _ in results):
            owned = [
                [x for x, owner in results if owner == rank and x.dtype is dtype]
                for rank in range(self.size)
            ]
            sizes = [sum(map(len, tensors)) for tensors in owned]
            for rank, (tensors, room) in enumerate(
                zip(owned, self._room(dtype, sizes), strict=True)
            ):
                parts = room[: sizes[rank]].split([*map(len, tensors)]) if tensors else ()
                (own if rank == self.rank else theirs).extend(zip(tensors, parts, strict=True))
        copy_all([part for _, part in own], [tensor for tensor, _ in own])
        self._ranks.meet()
        copy_all([tensor for tensor, _ in theirs], [part for _, part in theirs])

    def _room(self, dtype: torch.dtype, sizes: list[int]) -> list[Tensor]:
        held = list(map(len, self._rooms.get(dtype, ()))) or [-1] * self.size
        if (needed := list(map(max, sizes, held))) != held:
            self._rooms[dtype] = shared_buffers(self._ranks, needed, dtype, torch.device("cpu"))
        return self._rooms[dtype]

    def _broadcast(self, results: Sequence[tuple[Tensor, int]]) -> None:
        messages = [self._ranks.sendable(tensor) for tensor, _ in results]
        under_way = [
            dist.broadcast(message, group=self._ranks.group, async_op=True, group_src=rank)
            for message, (_, rank) in zip(messages, results, strict=True)
        ]
        for work, message, (tensor, _) in zip(under_way, messages, results, strict=True):
            work.wait()
            tensor.copy_(message)  # which does nothing where they are one


def _processor(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
