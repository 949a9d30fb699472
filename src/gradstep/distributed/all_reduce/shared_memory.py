"""Buckets for ranks on one machine, which read each other's memory and so send nothing."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property

import torch
from torch import Tensor

from gradstep.compat.dtensor import copy_all
from gradstep.distributed.all_reduce.buckets import Bucket
from gradstep.distributed.ranks import Ranks, SharedError

_CLOSE_ON_EXEC = 1


class NoSharedMemory(SharedError):
    def __init__(self) -> None:
        super().__init__(
            "shared_memory=True needs parameters on the CPU, all ranks on one Linux machine under "
            "one user, and memory for each rank's gradients. Leave it out to fall back on Gloo."
        )


class SharedBucket(Bucket):
    """All ranks must have started a sum or a gather before any finishes it.

    Until they meet again, rank r alone touches the r-th stretch, in every rank's buffer. Without
    sharding there is one total, which all ranks read.
    """

    @cached_property
    def _parts(self) -> list[Tensor]:
        """This rank's stretch, in each rank's buffer. The first is where the sum may lie."""
        rank = self._ranks.rank
        if not self._sharded:
            return list(map(self._stretch_of, self._everyones))
        parts = [flat.split(self._lengths)[rank] for flat in self._everyones]
        return [parts.pop(rank), *parts]

    @cached_property
    def _their_views(self) -> list[Tensor]:
        """Each of the other ranks' slots, in its owner's buffer."""
        return [
            self._everyones[slot.rank].as_strided(
                slot.view.shape, slot.view.stride(), slot.view.storage_offset()
            )
            for slot in self._their_slots
        ]

    @cached_property
    def summed_here(self) -> Tensor:
        return self.total if self._sharded else self._stretch_of(self.total)

    def start_sum(self, packed: Tensor) -> None:
        """It is already where the others find it."""

    def finish_sum(self, factors: Sequence[float] = ()) -> None:
        factors = list(factors)
        if factors and self._sharded:
            factors.insert(0, factors.pop(self._ranks.rank))
        self._add_up(self._parts, factors)

    def start_gather(self, wholes: Sequence[Tensor]) -> None:
        self._pack_own(wholes)

    def finish_gather(self, wholes: Sequence[Tensor]) -> None:
        copy_all([slot.of(wholes[slot.row]) for slot in self._their_slots], self._their_views)

    def _stretch_of(self, flat: Tensor) -> Tensor:
        return flat.tensor_split(self._ranks.size)[self._ranks.rank]

    def _as_flat(self, tensors: Sequence[Tensor | None]) -> None:
        """Nothing is sent from where it lies: the others can see only the buffer."""

    def _allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._everyones = shared_buffers(self._ranks, [size] * self._ranks.size, dtype, device)
        return self._everyones[self._ranks.rank]

    def _allocate_total(self, dtype: torch.dtype) -> Tensor:
        if self._sharded:
            return super()._allocate_total(dtype)
        if dtype is self.flat.dtype:
            return self._everyones[0]
        sizes = [len(self.flat), *[0] * (self._ranks.size - 1)]
        return shared_buffers(self._ranks, sizes, dtype, self.flat.device)[0]


def shared_buffers(
    ranks: Ranks, sizes: list[int], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """A buffer of each rank's, which all of them map. If one rank cannot, it raises on all."""
    if (channel := ranks.channel) is None:
        raise NoSharedMemory
    own, flats = None, []
    with ExitStack() as opened:
        with suppress(OSError):
            if device.type == "cpu":
                own = _new_file((sizes[ranks.rank] + 1) * dtype.itemsize, opened)
        files = channel.swap_files(own)
        for file in files.values():
            opened.callback(os.close, file)
        if own is not None and len(files := files | {ranks.rank: own}) == ranks.size:
            paths = [f"/proc/self/fd/{files[rank]}" for rank in range(ranks.size)]
            with suppress(RuntimeError):
                flats = [
                    torch.from_file(path, True, size + 1, dtype=dtype, device=device)[:size]
                    for path, size in zip(paths, sizes, strict=True)
                ]
    if not all(count for (count,) in ranks.gather_numbers([len(flats)])):
        raise NoSharedMemory
    return flats


def _new_file(size: int, opened: ExitStack) -> int:
    """It has no name, so only the ranks can open it, and even a killed job leaves nothing behind.

    Nor does it count against /dev/shm, which in a container is small.
    """
    # Many builds of Python lack os.memfd_create.
    file: int = ctypes.CDLL(None).memfd_create(b"gradstep", _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError("memfd_create failed")
    opened.callback(os.close, file)
    os.fchmod(file, 0o600)
    os.posix_fallocate(file, 0, size)  # or a lack of memory would show later, as SIGBUS
    return file
