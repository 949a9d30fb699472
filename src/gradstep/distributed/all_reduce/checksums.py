"""Finds ranks whose weights differ, without reading all of a large model at every step."""

import zlib
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.compat.internals import version_of
from gradstep.distributed.model_tensors import bit_sum
from gradstep.distributed.ranks import Ranks, SharedError, digest
from gradstep.kernels import checks

_BYTES_A_STEP = 2**18
_SMALLEST_SLICE = 2**8  # bytes
_ROUND = 256  # steps, in which every weight is compared at least once


class WeightChecksums:
    """A write that moves a version counter has all weights compared at the next step.

    One through `.data` moves none. So each step also reads a slice of every tensor on the CPU, and
    those of a small model whole. On a GPU that would make the step wait.
    """

    def __init__(self, names: Mapping[Tensor, str], versions: dict[int, int]) -> None:
        """Players share `versions`, since one's update is no write from outside to another."""
        self._tensors, self._names, self._versions = list(names), list(names.values()), versions
        self._counted = [tensor for tensor in names if not tensor.is_inference()]
        self._ids = list(map(id, self._counted))
        self._look_up_memory()

    def was_written(self) -> bool:
        return list(map(self._versions.get, self._ids)) != list(map(version_of, self._counted))

    def accept(self) -> None:
        """The ranks have the same weights now."""
        self._versions.update(zip(self._ids, map(version_of, self._counted), strict=True))

    def checksum(self, step: int, was_written: bool) -> int:
        if not self._guard.holds():
            self._look_up_memory()
        checksum = 0
        for memory, length, slices in self._memory:
            start = step % slices * length
            checksum = zlib.crc32(memory[start : start + length], checksum)
        if was_written or step % _ROUND == 0:
            return digest((checksum, [x is not None and bit_sum(x) for x in self._readable()]))
        return checksum

    def compare(self, ranks: Ranks) -> None:
        """Reads everything, and raises on all ranks with the name of a tensor that differs."""
        own = [
            0 if x is None else zlib.crc32(_bytes_of(x.cpu().contiguous()).data)
            for x in self._readable()
        ]
        first, *others = ranks.gather_numbers(own)
        for rank, theirs in enumerate(others, 1):
            for name in compress(self._names, map(float.__ne__, first, theirs)):
                raise SharedError(
                    f"compared with rank 0, rank {rank} has other weights, first in {name}. After "
                    "the optimizer is built, write or load the same weights on every rank."
                )

    def _readable(self) -> list[Tensor | None]:
        """Offloading may have taken a frozen weight's memory away."""
        return [None if x.is_meta or checks.lost_storage(x) else x for x in self._tensors]

    def _look_up_memory(self) -> None:
        self._guard = checks.TensorGuard(self._tensors)
        memories = [_bytes_of(x) for x in self._tensors if x.is_cpu and checks.is_addressable(x)]
        turns = min(_ROUND, 1 + sum(map(len, memories)) // _BYTES_A_STEP)
        self._memory: list[tuple[Any, int, int]] = []
        for memory in filter(len, memories):
            length = max(_SMALLEST_SLICE, -(-len(memory) // turns))
            self._memory.append((memory.data, length, -(-len(memory) // length)))


def _bytes_of(tensor: Tensor) -> NDArray[Any]:
    """`numpy()` would forbid a later resize of the storage."""
    return np.from_dlpack(tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8))
