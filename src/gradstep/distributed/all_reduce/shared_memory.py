"""Buckets for ranks on one machine, which read each other's memory and so send nothing."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property

import torch
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.distributed.all_reduce.buckets import Bucket
from gradstep.distributed.ranks import Ranks, SharedError

_FOLDER = "/dev/shm"


class SharedBucket(Bucket):
    """All ranks must have started a sum or a gather before any finishes it.

    Until they meet again, rank r alone touches the r-th stretch, in every rank's buffer.
    """

    @cached_property
    def _mine(self) -> list[Tensor]:
        """This rank's stretch, in each rank's buffer."""
        rank, ranks = self._ranks.rank, self._ranks.size
        if self._sharded:
            return [flat.split(self._lengths)[rank] for flat in self._everyones]
        return [flat.tensor_split(ranks)[rank] for flat in self._everyones]

    @cached_property
    def _their_views(self) -> list[Tensor]:
        """Each of the other ranks' slots, in its owner's buffer."""
        return [
            self._everyones[slot.rank].as_strided(
                slot.view.shape, slot.view.stride(), slot.view.storage_offset()
            )
            for slot in self._their_slots
        ]

    def start_sum(self, packed: Tensor) -> None:
        """It is already where the others find it."""

    def finish_sum(self) -> None:
        total = self._mine[self._ranks.rank]
        others = [stretch for stretch in self._mine if stretch is not total]
        for other in others:
            total.add_(other)
        if not self._sharded:
            copy_all(others, [total] * len(others))

    def start_gather(self, wholes: Sequence[Tensor]) -> None:
        self._pack_own(wholes)

    def finish_gather(self, wholes: Sequence[Tensor]) -> None:
        copy_all([slot.of(wholes[slot.row]) for slot in self._their_slots], self._their_views)

    def _as_flat(self, tensors: Sequence[Tensor | None]) -> None:
        """Nothing is sent from where it lies: the others can see only the buffer."""

    def _allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            raise SharedError("shared_memory=True is for parameters on the CPU, and Gloo")
        self._everyones = [flat[:size] for flat in _map_everyones(self._ranks, size + 1, dtype)]
        return self._everyones[self._ranks.rank]


def _map_everyones(ranks: Ranks, size: int, dtype: torch.dtype) -> list[Tensor]:
    """The files go as soon as all ranks have mapped them, so a killed job leaves none."""
    with ExitStack() as files:
        try:
            file = files.enter_context(tempfile.NamedTemporaryFile(prefix="gradstep", dir=_FOLDER))
            os.posix_fallocate(file.fileno(), 0, size * dtype.itemsize)  # or a write would crash
            name = file.name
        except OSError:
            name = ""
        names = ranks.gather_text(name)
        is_usable = all(os.access(name, os.R_OK | os.W_OK) for name in names)
        flats = [torch.from_file(name, True, size, dtype=dtype) for name in names if is_usable]
        if not all(usable for (usable,) in ranks.gather_numbers([is_usable])):
            raise SharedError(
                f"shared_memory=True needs all ranks on one machine, and room in {_FOLDER} for "
                "each rank's gradients. Docker gives it only 64 MB without --shm-size."
            )
    return flats
