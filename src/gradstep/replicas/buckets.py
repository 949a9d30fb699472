"""Flat buffers in which the tensors of many parameters travel as one message."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.replicas.contents import dense_strides
from gradstep.replicas.partition import Cut
from gradstep.replicas.ranks import Ranks

BUCKET_SIZE = 2**21  # elements. A bucket is closed once it has so many.


def runs(tensors: Iterable[tuple[int, Tensor]]) -> Iterator[list[int]]:
    """Groups indices into buckets of one dtype and kind of device, in the order that they fill."""
    members: dict[tuple[str, torch.dtype], list[int]] = {}
    sizes: dict[tuple[str, torch.dtype], int] = {}
    for index, tensor in tensors:
        kind = tensor.device.type, tensor.dtype
        members.setdefault(kind, []).append(index)
        sizes[kind] = sizes.get(kind, 0) + tensor.numel()
        if sizes[kind] >= BUCKET_SIZE:
            del sizes[kind]
            yield members.pop(kind)
    yield from members.values()


class _Slot(NamedTuple):
    row: int
    cut: Cut | None  # None if the slot takes the whole tensor
    rank: int
    view: Tensor

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.cut is None else self.cut.piece(tensor, self.rank)


class Bucket:
    """Without `cuts`, one stretch that every rank keeps. With them, a stretch for each owner.

    This rank's own stretch comes last, so that the rest is one tensor, and is all that travels.
    """

    def __init__(
        self,
        like: Mapping[int, Tensor],
        dtype: torch.dtype,
        ranks: Ranks,
        cuts: Mapping[Tensor, Cut] | None,
    ) -> None:
        self.indices, self._ranks, self._sharded = list(like), ranks, cuts is not None
        others = [rank for rank in range(ranks.size) if rank != ranks.rank] if cuts else []
        slots, lengths = [], [0] * ranks.size
        for rank in (*others, ranks.rank):
            for index, tensor in like.items():
                cut = cuts[tensor] if cuts else None
                if cut is None or cut.involves(rank):
                    slot = _Slot(index, cut if cut and cut.owner is None else None, rank, tensor)
                    slots.append(slot._replace(view=slot.of(tensor.detach())))
                    lengths[rank] += slots[-1].view.numel()
        device = ranks.sendable(slots[0].view.new_empty(0)).device
        self.flat = torch.empty(sum(lengths), dtype=dtype, device=device)
        parts = self.flat.split([slot.view.numel() for slot in slots])
        self._slots = [
            slot._replace(view=part.as_strided(slot.view.shape, dense_strides(slot.view)))
            for slot, part in zip(slots, parts, strict=True)
        ]
        self._own_slots = [slot for slot in self._slots if slot.rank == ranks.rank]
        self._their_slots = self._slots[: len(slots) - len(self._own_slots)]
        own_length = lengths[ranks.rank]
        self._theirs, self.own = self.flat.split([len(self.flat) - own_length, own_length])
        # What each other rank has for our stretch, or gets of it.
        self._copies = self.flat.new_empty(len(others), own_length)
        self._their_lengths = [lengths[rank] * (rank in others) for rank in range(ranks.size)]
        self._own_lengths = [own_length * (rank in others) for rank in range(ranks.size)]
        self._work: Any = None

    def own_views(self) -> dict[int, Tensor]:
        return {slot.row: slot.view for slot in self._own_slots}

    def fill(self, terms: Sequence[tuple[Sequence[Tensor | None], float]]) -> None:
        """Takes the sum of `factor * tensors` over the terms. A missing tensor counts as zero."""
        if not terms:
            self.flat.zero_()
        for position, (tensors, factor) in enumerate(terms):
            views, pieces, missing = [], [], []
            for slot in self._slots:
                if (tensor := tensors[slot.row]) is None:
                    missing.append(slot.view)
                else:
                    views.append(slot.view)
                    pieces.append(slot.of(tensor.to_dense()))
            if position and views:
                moved = [piece.to(self.flat.device) for piece in pieces]
                torch._foreach_add_(views, moved, alpha=factor)
            elif not position:
                _copy(views, pieces)
                if missing:
                    torch._foreach_zero_(missing)
                if factor != 1:
                    self.flat.mul_(factor)

    def start_sum(self) -> None:
        if self._sharded:
            self._swap(self._copies.view(-1), self._theirs, self._own_lengths, self._their_lengths)
        else:
            self._work = dist.all_reduce(self.flat, group=self._ranks.group, async_op=True)

    def finish_sum(self) -> None:
        """Afterwards `own` holds the sum over all ranks."""
        self._work.wait()
        for copy in self._copies:
            self.own.add_(copy)

    def start_gather(self, pieces: Sequence[Tensor]) -> None:
        """Sends this rank's `pieces`, which stand by index, to all the others."""
        slots = self._own_slots
        _copy([slot.view for slot in slots], [pieces[slot.row] for slot in slots])
        sent = self.own if len(self._copies) == 1 else self._copies.copy_(self.own).view(-1)
        self._swap(self._theirs, sent, self._their_lengths, self._own_lengths)

    def finish_gather(self, wholes: Sequence[Tensor]) -> None:
        """Writes the other ranks' pieces into `wholes`."""
        self._work.wait()
        slots = self._their_slots
        _copy([slot.of(wholes[slot.row]) for slot in slots], [slot.view for slot in slots])

    def _swap(self, into: Tensor, sent: Tensor, received: list[int], given: list[int]) -> None:
        # On Gloo this takes half as long as `reduce_scatter` or `all_gather`.
        self._work = dist.all_to_all_single(
            into, sent, received, given, group=self._ranks.group, async_op=True
        )


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
