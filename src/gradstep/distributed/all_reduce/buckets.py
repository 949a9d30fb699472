"""Flat buffers in which the tensors of many parameters travel as one message."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not, not_
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.compat.internals import foreach_add_, foreach_zero_
from gradstep.distributed.all_reduce.partition import ShardSpec
from gradstep.distributed.model_tensors import dense_strides
from gradstep.distributed.ranks import Ranks
from gradstep.kernels.element import working_dtype

BUCKET_SIZE = 2**22  # elements. A bucket is closed once it has so many.
_CHUNK = 2**17  # elements that a CPU widens at once, so that they stay in its cache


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
    """Without `specs`, one stretch that every rank keeps. With them, a stretch for each owner.

    One that `widens` carries half-precision numbers as they are, and sums them in float32.
    """

    def __init__(
        self,
        like: Mapping[int, Tensor],
        dtype: torch.dtype,
        ranks: Ranks,
        specs: Mapping[Tensor, ShardSpec] | None,
        widens: bool = False,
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
        self.flat = self._allocate(sum(self._lengths), dtype, ranks.carrier(slots[0].view.device))
        parts = self.flat.split([slot.view.numel() for slot in slots])
        self._slots = [
            slot._replace(view=part.as_strided(slot.view.shape, dense_strides(slot.view)))
            for slot, part in zip(slots, parts, strict=True)
        ]
        self._own_slots = [slot for slot in self._slots if slot.rank == ranks.rank]
        self._their_slots = [slot for slot in self._slots if slot.rank != ranks.rank]
        self._views = [slot.view for slot in self._slots]
        self._own = self.flat.split(self._lengths)[ranks.rank]
        # Where this rank finds the sum of its stretch.
        self.total = self._allocate_total(working_dtype(dtype) if widens else dtype)
        self._widens = self.total.dtype is not dtype
        self._received: Tensor | None = None  # what each rank has for our stretch
        self._is_one_tensor_by_rows = len(like) == 1 and all(
            slot.cut and slot.cut.dim == 0 and slot.view.is_contiguous() for slot in self._slots
        )
        self._work: list[Any] = []
        self._is_in_place = False

    @property
    def summed_here(self) -> Tensor:
        """The part of `total` that this rank may write to."""
        return self.total

    def totals(self) -> dict[int, Tensor]:
        """Views of `total`, by row."""
        parts = self.total.split([slot.view.numel() for slot in self._own_slots])
        return {
            slot.row: part.as_strided(slot.view.shape, slot.view.stride())
            for slot, part in zip(self._own_slots, parts, strict=False)
        }

    def pack(self, terms: Sequence[tuple[Sequence[Tensor | None], float]]) -> Tensor:
        """The sum of `factor * tensors` over the terms. A missing tensor counts as zero.

        A bucket that widens takes one term, and its factor comes with `finish_sum`.
        """
        if self._widens and terms:
            ((tensors, _),) = terms
            terms = [(tensors, 1)]
        if (
            len(terms) == 1
            and terms[0][1] == 1
            and (flat := self._as_flat(terms[0][0])) is not None
        ):
            return flat
        if not terms:
            self.flat.zero_()
        for position, (tensors, factor) in enumerate(terms):
            views, pieces, missing = self._pieces(tensors)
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
        ranks, size = self._ranks, len(self._own)
        if self._sharded:  # on Gloo this takes half as long as `reduce_scatter`
            lengths = [size] * ranks.size, self._lengths
        elif self._widens:  # two ranks swap all that they have
            lengths = ([size, 0] if ranks.rank else [0, size],) * 2
        else:
            self._work = [dist.all_reduce(packed, group=ranks.group, async_op=True)]
            return
        if self._received is None:
            self._received = self.flat.new_empty(ranks.size if self._sharded else 1, size)
        into = self._received.view(-1)
        self._work = [dist.all_to_all_single(into, packed, *lengths, ranks.group, True)]

    def has_arrived(self) -> bool:
        """Whether `finish_sum` has something to do, and need not wait."""
        return self.flat.is_cpu and any(work.is_completed() for work in self._work)

    def finish_sum(self, factors: Sequence[float] = ()) -> None:
        """Afterwards `total` holds the sum. `factors` are those of each rank's term."""
        if self._wait() and self._received is not None:
            parts = list(self._received)
            if not self._sharded:
                parts.insert(self._ranks.rank, self.flat)
            self._add_up(parts, factors)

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

    def _allocate_total(self, dtype: torch.dtype) -> Tensor:
        return self._own if dtype is self._own.dtype else torch.empty_like(self._own, dtype=dtype)

    def _pieces(self, tensors: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The views that have a tensor, its piece for each, and the views that have none."""
        pieces: list[Any]
        if self._sharded:
            pieces = [x if (x := tensors[s.row]) is None else s.of(x) for s in self._slots]
        else:
            pieces = list(map(tensors.__getitem__, self.rows))
        if all(present := list(map(is_not, pieces, repeat(None)))):
            return self._views, pieces, []
        missing = compress(self._views, map(not_, present))
        return [*compress(self._views, present)], [*compress(pieces, present)], [*missing]

    def _add_up(self, parts: Sequence[Tensor], factors: Sequence[float]) -> None:
        """Widening gives the same bits as if each rank had done it before sending."""
        total = self.summed_here
        if not self._widens:
            first, *others = parts
            torch.add(first, others[0] if others else 0, out=total)
            for other in others[1:]:
                total.add_(other)
            return
        size = _CHUNK if total.is_cpu else max(1, len(total))
        for into, *chunks in zip(*(x.split(size) for x in (total, *parts)), strict=True):
            for position, (chunk, factor) in enumerate(zip(chunks, factors, strict=True)):
                wide = chunk.float() if position else into.copy_(chunk)
                if factor != 1:
                    wide.mul_(factor)
                if position:
                    into.add_(wide)

    def _pack_own(self, wholes: Sequence[Tensor]) -> Tensor:
        slots = self._own_slots
        copy_all([slot.view for slot in slots], [slot.of(wholes[slot.row]) for slot in slots])
        return self.flat

    def _as_flat(self, tensors: Sequence[Tensor | None]) -> Tensor | None:
        """The bucket's one tensor, if it already lies in memory as the stretches do."""
        tensor, flat = tensors[self.rows[0]], self.flat
        if not self._is_one_tensor_by_rows or tensor is None:
            return None
        fits = tensor.is_contiguous() and (tensor.dtype, tensor.device) == (flat.dtype, flat.device)
        return tensor.detach().resolve_neg().view(-1) if fits else None

    def _wait(self) -> bool:
        work, self._work = self._work, []
        for each in work:
            each.wait()
        return bool(work)
