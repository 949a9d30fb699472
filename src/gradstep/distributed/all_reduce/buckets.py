"""Flat buffers in which the tensors of many parameters travel as one message."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.compat.internals import foreach_add_, foreach_zero_
from gradstep.distributed.all_reduce.partition import ShardSpec
from gradstep.distributed.model_tensors import dense_strides
from gradstep.distributed.ranks import Ranks
from gradstep.kernels.element import upcast

BUCKET_SIZE = 2**22  # elements. A bucket is closed once it has so many.


def runs(tensors: Iterable[tuple[int, Tensor]], sharded: bool) -> Iterator[list[int]]:
    """Groups rows into buckets of one dtype and kind of device, in the order that they fill.

    A large sharded tensor has a bucket to itself, so that it can travel from where it lies.
    """
    members: dict[tuple[str, torch.dtype], list[int]] = {}
    sizes: dict[tuple[str, torch.dtype], int] = {}
    for row, tensor in tensors:
        if sharded and tensor.numel() >= BUCKET_SIZE // 2:
            yield [row]
            continue
        kind = tensor.device.type, tensor.dtype
        members.setdefault(kind, []).append(row)
        sizes[kind] = sizes.get(kind, 0) + tensor.numel()
        if sizes[kind] >= BUCKET_SIZE:
            del sizes[kind]
            yield members.pop(kind)
    yield from members.values()


class _Slot(NamedTuple):
    row: int
    cut: ShardSpec | None  # None if the slot takes the whole tensor
    rank: int
    view: Tensor

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.cut is None else self.cut.piece(tensor, self.rank)


class Bucket:
    """Without `specs`, one stretch that every rank keeps. With them, a stretch for each owner."""

    def __init__(
        self,
        like: Mapping[int, Tensor],
        dtype: torch.dtype,
        ranks: Ranks,
        specs: Mapping[Tensor, ShardSpec] | None,
    ) -> None:
        self.rows, self._ranks, self._sharded = list(like), ranks, specs is not None
        slots, self._lengths = [], [0] * ranks.size
        for rank in range(ranks.size) if specs else [ranks.rank]:
            for row, tensor in like.items():
                cut = specs[tensor] if specs else None
                if cut is None or cut.involves(rank):
                    slot = _Slot(row, cut if cut and cut.owner is None else None, rank, tensor)
                    slots.append(slot._replace(view=slot.of(tensor.detach())))
                    self._lengths[rank] += slots[-1].view.numel()
        device = ranks.sendable(slots[0].view.new_empty(0)).device
        self.flat = self._allocate(sum(self._lengths), dtype, device)
        parts = self.flat.split([slot.view.numel() for slot in slots])
        self._slots = [
            slot._replace(view=part.as_strided(slot.view.shape, dense_strides(slot.view)))
            for slot, part in zip(slots, parts, strict=True)
        ]
        self._own_slots = [slot for slot in self._slots if slot.rank == ranks.rank]
        self._their_slots = [slot for slot in self._slots if slot.rank != ranks.rank]
        self.own = self.flat.split(self._lengths)[ranks.rank]
        self._received: Tensor | None = None  # what each rank has for our stretch
        self._is_one_tensor_by_rows = len(like) == 1 and all(
            slot.cut and slot.cut.dim == 0 and slot.view.is_contiguous() for slot in self._slots
        )
        self._work: list[Any] = []
        self._is_in_place = False

    def own_views(self) -> dict[int, Tensor]:
        return {slot.row: slot.view for slot in self._own_slots}

    def pack(self, terms: Sequence[tuple[Sequence[Tensor | None], float]]) -> Tensor:
        """The sum of `factor * tensors` over the terms. A missing tensor counts as zero."""
        if (
            len(terms) == 1
            and terms[0][1] == 1
            and (flat := self._as_flat(terms[0][0])) is not None
        ):
            return flat
        if not terms:
            self.flat.zero_()
        for position, (tensors, factor) in enumerate(terms):
            views, pieces, missing = [], [], []
            for slot in self._slots:
                if (tensor := tensors[slot.row]) is None:
                    missing.append(slot.view)
                else:
                    views.append(slot.view)
                    pieces.append(
                        slot.of(upcast(tensor).to_dense() if tensor.is_sparse else tensor)
                    )
            if position and views:
                moved = [piece.to(self.flat.device) for piece in pieces]
                foreach_add_(views, moved, alpha=factor)
            elif not position:
                copy_all(views, pieces)
                if missing:
                    foreach_zero_(missing)
                if factor != 1:
                    self.flat.mul_(factor)
        return self.flat

    def start_sum(self, packed: Tensor) -> None:
        ranks = self._ranks
        if not self._sharded:
            self._work = [dist.all_reduce(packed, group=ranks.group, async_op=True)]
            return
        if self._received is None:
            self._received = self.flat.new_empty(ranks.size, len(self.own))
        # On Gloo this takes half as long as `reduce_scatter`.
        lengths = [len(self.own)] * ranks.size, self._lengths
        into = self._received.view(-1)
        self._work = [dist.all_to_all_single(into, packed, *lengths, ranks.group, True)]

    def has_arrived(self) -> bool:
        """Whether `finish_sum` has something to do, and need not wait."""
        return self.flat.is_cpu and any(work.is_completed() for work in self._work)

    def finish_sum(self) -> None:
        """Afterwards `own` holds the sum over all ranks."""
        if self._wait() and self._received is not None:
            first, *others = self._received
            torch.add(first, others[0] if others else 0, out=self.own)
            for other in others[1:]:
                self.own.add_(other)

    def start_gather(self, wholes: Sequence[Tensor]) -> None:
        """Sends this rank's pieces of `wholes`, which stand by row, to all the others."""
        flat = self._as_flat(wholes)
        self._is_in_place = flat is not None
        if flat is None:
            flat = self._pack_own(wholes)
        # On Gloo these take a third as long as `all_gather`.
        self._work = [
            dist.broadcast(stretch, group=self._ranks.group, async_op=True, group_src=rank)
            for rank, stretch in enumerate(flat.split(self._lengths))
            if len(stretch)
        ]

    def finish_gather(self, wholes: Sequence[Tensor]) -> None:
        """Afterwards `wholes` hold the other ranks' pieces."""
        if self._wait() and not self._is_in_place:
            slots = self._their_slots
            copy_all([slot.of(wholes[slot.row]) for slot in slots], [slot.view for slot in slots])

    def _allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def _pack_own(self, wholes: Sequence[Tensor]) -> Tensor:
        slots = self._own_slots
        copy_all([slot.view for slot in slots], [slot.of(wholes[slot.row]) for slot in slots])
        return self.flat

    def _as_flat(self, tensors: Sequence[Tensor | None]) -> Tensor | None:
        """The bucket's one tensor, if it already lies in memory as the stretches do."""
        tensor, flat = tensors[self.rows[0]], self.flat
        if not self._is_one_tensor_by_rows or tensor is None or tensor.is_sparse:
            return None
        fits = tensor.is_contiguous() and (tensor.dtype, tensor.device) == (flat.dtype, flat.device)
        return tensor.detach().resolve_neg().view(-1) if fits else None

    def _wait(self) -> bool:
        work, self._work = self._work, []
        for each in work:
            each.wait()
        return bool(work)
