"""Sparse gradients on the CPU, in time and memory that follow the rows that they store."""

import ctypes
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numpy.typing import NDArray
from torch import Tensor

from gradstep.compat.internals import sparse_parts
from gradstep.kernels.cpu import loops as kernels
from gradstep.kernels.cpu.executor import GRAIN, NumbaExecutor, parallel_for
from gradstep.kernels.element import working_dtype
from gradstep.kernels.executor import Inputs, Launch, Row
from gradstep.kernels.sparse import out_of_bounds


class NumbaSparseExecutor(NumbaExecutor):
    """For one contiguous parameter. Its only chunk stands for all rows of the gradient."""

    def __init__(self, rows: dict[int, Row], inputs: Inputs) -> None:
        super().__init__(rows, inputs)
        ((self._index, row),) = rows.items()
        self._name, self._shape = row.name, row.weight.shape
        self._work = work = working_dtype(row.weight.dtype)
        self._job_words = self._whole.view(np.int64).data
        self._context = ctypes.c_void_p(self._whole.ctypes.data)
        self._measure = partial(kernels.measure_kernel(work, True).ctypes, 0, 1, self._context)
        update = kernels.sparse_update_kernel(row.variant.program(work))
        self._update, self._sum_rows = ctypes.c_void_p(update.address), _summing_kernel(work)
        self._held: Any = None  # what the kernels point at
        # For the sums of repeated rows. Fresh pages would cost more than the sums.
        self._room = torch.empty(0, dtype=work, device="cpu").numpy()

    def measure(self) -> tuple[float, bytes]:
        gradient, job = self.inputs.sparse_gradients[self._index], self._job_words
        job[_COUNT], self._held = 0, None
        if gradient is not None and (parts := sparse_parts(gradient))[1].numel():
            values = parts[1] if parts[1].dtype is self._work else parts[1].to(self._work)
            indices, rows = parts[0].numpy(force=True), values.numpy(force=True)
            if len(indices) != 1:
                indices = self._flattened(indices)
            rows = np.ascontiguousarray(rows).reshape(len(rows), -1)
            width, indices = rows.shape[1], np.ascontiguousarray(indices).reshape(len(rows))
            if not rows.size <= len(self._room) <= 4 * rows.size + 2**16:
                self._room = np.empty(2 * rows.size, rows.dtype)
            try:
                stored, job[_STORED], count = self._sum_rows(
                    indices, rows, self._shape.numel() // width, self._room
                )
            except IndexError:
                raise out_of_bounds(self._name) from None
            self._held, job[_WIDTH], job[_COUNT] = (stored, rows), width, count
        self._measure()
        return self._total(), self._read_statistics()

    def launches(self, norm: float | Tensor) -> list[Launch]:
        self._norm.value = norm = float(norm)
        held, self._held, job = self._held, None, self._job_words
        if held is None or not norm <= self.inputs.limit[0]:
            return []
        bounds = map(ctypes.c_int64, (0, job[_COUNT], 1 + GRAIN // job[_WIDTH]))
        return [partial(parallel_for, *bounds, self._update, self._context), partial(len, held)]

    def _flattened(self, indices: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.asarray(np.ravel_multi_index(tuple(indices), self._shape[: len(indices)]))
        except ValueError:
            raise out_of_bounds(self._name) from None

    def _cut(self, indices: list[int]) -> NDArray[Any]:
        return super()._cut(indices)[:1]


_STORED, _COUNT, _WIDTH = map(kernels.JOB.names.index, ("stored", "count", "width"))  # type: ignore[union-attr]


@cache
def _summing_kernel(dtype: torch.dtype) -> Any:
    element = types.float64 if dtype is torch.float64 else types.float32
    signature = types.int64[::1], element[:, ::1], types.int64, element[::1]
    return kernels.cached(njit, _sum_repeated_rows, signature)


def _sum_repeated_rows(indices: Any, values: Any, height: int, room: Any) -> tuple[Any, ...]:
    """The distinct rows as `STORED` has them, the address of that list, and its length.

    A row that stands once is read where it lies. A hash table spares a sort.
    """
    bits, width = 1 + int(np.log2(2 * len(indices))), values.shape[1]
    table = np.full(1 << bits, -1, np.int64)
    stored, firsts = np.empty((len(indices), 2), np.int64), np.empty_like(indices)
    sums, places = room[: values.size].reshape(-1, width), np.full_like(indices, -1)
    count = summed = 0
    for i, index in enumerate(indices):
        if not 0 <= index < height:
            raise IndexError
        slot = np.int64(np.uint64(index) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
        while table[slot] >= 0 and stored[table[slot], 0] != index:
            slot = (slot + 1) & (len(table) - 1)
        k, row = table[slot], values[i]
        if k < 0:
            table[slot], firsts[count] = count, i
            stored[count, 0], stored[count, 1] = index, np.int64(row.ctypes.data)
            count += 1
            continue
        if places[k] < 0:  # its first repeat
            places[k], stored[k, 1] = summed, np.int64(sums[summed].ctypes.data)
            summed += 1
            total, first = sums[places[k]], values[firsts[k]]
            for j in range(width):
                total[j] = first[j]
        total = sums[places[k]]
        for j in range(width):
            total[j] += row[j]
    return stored, np.int64(stored.ctypes.data), count
