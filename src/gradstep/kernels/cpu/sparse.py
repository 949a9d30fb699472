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
    """For one contiguous parameter. Its only chunk spans the summed rows of the gradient."""

    def __init__(self, rows: dict[int, Row], inputs: Inputs) -> None:
        super().__init__(rows, inputs)
        ((self._index, row),) = rows.items()
        self._name, self._shape = row.name, row.weight.shape
        self._work = work = working_dtype(row.weight.dtype)
        self._gradients = np.zeros_like(inputs.gradient_addresses)  # the table's says "absent"
        self._whole["gradients"] = self._gradients.ctypes.data
        self._job_words, self._chunk_words = self._whole.view(np.int64), self._chunks.view(np.int64)
        self._context = ctypes.c_void_p(self._whole.ctypes.data)
        self._measure = partial(kernels.measure_kernel(work).ctypes, 0, 1, self._context)
        update = kernels.sparse_update_kernel(row.variant.program(work))
        self._update, self._sum_rows = ctypes.c_void_p(update.address), _summing_kernel(work)
        self._summed: Any = None  # the distinct indices and their rows, which kernels point at
        self._room = torch.empty(
            0, dtype=work, device="cpu"
        ).numpy()  # fresh pages cost more than sums

    def measure(self) -> tuple[float, bytes]:
        gradient, self._summed = self.inputs.sparse_gradients[self._index], None
        self._gradients[self._index] = 0
        if gradient is not None and (parts := sparse_parts(gradient))[1].numel():
            indices, values = parts[0].numpy(force=True), parts[1].to(self._work).numpy(force=True)
            if len(indices) != 1:
                indices = self._flattened(indices)
            values = np.ascontiguousarray(values).reshape(len(values), -1)
            width, indices = values.shape[1], np.ascontiguousarray(indices).reshape(len(values))
            if not values.size <= len(self._room) <= 4 * values.size + 2**16:
                self._room = np.empty(2 * values.size, values.dtype)
            try:
                *self._summed, where, self._gradients[self._index] = self._sum_rows(
                    indices, values, self._shape.numel() // width, self._room
                )
            except IndexError:
                raise out_of_bounds(self._name) from None
            self._job_words[_INDICES], self._job_words[_WIDTH] = where, width
            self._chunk_words[_STOP] = self._summed[1].size
        self._measure()
        return self._total(), self._statistics.tobytes()

    def launches(self, norm: float | Tensor) -> list[Launch]:
        self._norm.value = norm = float(norm)
        summed, self._summed = self._summed, None
        if summed is None or not norm <= self.inputs.limit[0]:
            return []
        count, width = summed[1].shape
        bounds = map(ctypes.c_int64, (0, count, 1 + GRAIN // width))
        return [partial(parallel_for, *bounds, self._update, self._context), partial(len, summed)]

    def _flattened(self, indices: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.asarray(np.ravel_multi_index(tuple(indices), self._shape[: len(indices)]))
        except ValueError:
            raise out_of_bounds(self._name) from None

    def _cut(self, indices: list[int]) -> NDArray[Any]:
        return super()._cut(indices)[:1]


_INDICES, _WIDTH = map(kernels.JOB.names.index, ("indices", "width"))  # type: ignore[union-attr]
_STOP = kernels.CHUNK.names.index("stop")  # type: ignore[union-attr]


@cache
def _summing_kernel(dtype: torch.dtype) -> Any:
    element = types.float64 if dtype is torch.float64 else types.float32
    signature = types.int64[::1], element[:, ::1], types.int64, element[::1]
    return kernels.cached(njit, _sum_repeated_rows, signature)


def _sum_repeated_rows(indices: Any, values: Any, height: int, room: Any) -> tuple[Any, ...]:
    """The distinct indices, their rows' sums, and both addresses. A hash table spares a sort."""
    bits = 1 + int(np.log2(2 * len(indices)))
    table = np.full(1 << bits, -1, np.int64)
    distinct, places, count = np.empty_like(indices), np.empty_like(indices), 0
    for i, index in enumerate(indices):
        if not 0 <= index < height:
            raise IndexError
        slot = np.int64(np.uint64(index) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
        while table[slot] >= 0 and distinct[table[slot]] != index:
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < 0:
            table[slot], distinct[count] = count, index
            count += 1
        places[i] = table[slot]
    sums = values
    if count < len(indices):
        sums, filled = room[: count * values.shape[1]].reshape(count, -1), 0
        for i in range(len(indices)):
            total, row = sums[places[i]], values[i]
            if places[i] == filled:
                filled += 1
                for j in range(len(row)):
                    total[j] = row[j]
            else:
                for j in range(len(row)):
                    total[j] += row[j]
    return distinct, sums, np.int64(distinct.ctypes.data), np.int64(sums.ctypes.data)
