"""Ranks that all hold the whole state, and divide a rule's costly tensor functions among them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.distributed.header import Header, agree
from gradstep.distributed.ranks import Ranks, digest


class RankTeam:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.rank, self.size = ranks, ranks.rank, ranks.size
        self.rounds_alike = True

    def compare_machines(self, parameters: Sequence[Tensor]) -> None:
        """torch's sums and products depend on the processor, and on the number of threads."""
        own = digest(sorted(map(_processor, {p.device for p in parameters})))
        self.rounds_alike = all(theirs == own for (theirs,) in self._ranks.gather_numbers([own]))

    def share(self, results: Sequence[tuple[Tensor, int]]) -> None:
        # A rank that has failed sends its error in the place of this header.
        layout = digest([(len(tensor), rank) for tensor, rank in results])
        agree(self._ranks, Header(digest("share"), layout=layout))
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
