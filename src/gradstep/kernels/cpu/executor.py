"""The CPU back end: compiled kernels, run over chunks of the table on torch's own threads.

Numba's `prange` would start a second pool, whose idle threads spin against torch's.
"""

import ctypes
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.compat.internals import DATA_PTR
from gradstep.kernels.cpu import loops as kernels
from gradstep.kernels.cpu.snapshot import snapshot
from gradstep.kernels.element import Variant
from gradstep.kernels.executor import AddressReader, Executor, Inputs, Launch, Row

CHUNK_SIZE = 16_384  # elements
CHUNK_OVERHEAD = 256  # what starting a chunk costs, in elements

GRAIN = 49_152  # the least work, in elements, that pays for waking another thread

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(
    sys.platform, "libtorch_cpu.so"
)
# Part of torch's stable C interface. ctypes releases the GIL around the call.
parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for

_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)


class NumbaExecutor(Executor):
    is_atomic = True
    snapshot = staticmethod(snapshot)

    def __init__(self, rows: dict[int, Row], inputs: Inputs, is_stage: bool = False) -> None:
        super().__init__(rows, inputs, is_stage)
        # Kernels hold the addresses of all these arrays, so they live as long as the executor.
        self._addresses = self.addresses()
        self._statistics = np.zeros((len(inputs.steps), 3))
        self._read_statistics = self._statistics.data.tobytes
        self._norm = ctypes.c_double()
        parts = [self._cut(indices) for indices in self.variants.values()]
        self._chunks = np.concatenate(parts)
        views = np.split(self._chunks, np.cumsum([len(part) for part in parts])[:-1])
        self._jobs = {
            variant: (self._job(chunks), int(chunks["position"][-1]) + _cost(chunks[-1:])[0])
            for variant, chunks in zip(self.variants, views, strict=True)
            if len(chunks)
        }
        self._whole = self._job(self._chunks)
        self._total = partial(kernels.total_kernel().ctypes, self._whole.ctypes.data)
        self._launches: dict[tuple[bool, bool], tuple[list[Launch], list[Launch]]] = {}

    @staticmethod
    def address_reader(count: int) -> AddressReader:
        """Calls `data_ptr` as Inductor's CPU kernels do, without Python's cost for each call."""
        if not DATA_PTR:
            return Executor.address_reader(count)
        get_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value or 0
        context = (ctypes.c_int64 * (3 + count))(get_item, DATA_PTR, count)
        results = memoryview(context).cast("B")[24:]
        kernel = _HOLDING_THE_GIL(kernels.address_kernel().address)

        def read(tensors: list[Tensor]) -> bytes:
            assert len(tensors) == count
            kernel(tensors, context)
            return results.tobytes()

        return read

    def measure(self) -> tuple[float, bytes]:
        for launch in self._compiled()[0]:
            launch()
        return self._total(), self._read_statistics()

    def launches(self, norm: float | Tensor) -> list[Launch]:
        self._norm.value = norm = float(norm)
        return self._compiled()[1] if norm <= self.inputs.limit[0] else []

    def _compiled(self) -> tuple[list[Launch], list[Launch]]:
        key = self.inputs.widened, self.inputs.some_idle
        if key not in self._launches:
            self._launches[key] = self._compile()
        return self._launches[key]

    def _compile(self) -> tuple[list[Launch], list[Launch]]:
        measures = [
            self._launch(kernels.measure_kernel(self.inputs.gradient_dtype(variant.dtype)), variant)
            for variant in self._jobs
        ]
        updates = [
            self._launch(kernels.update_kernel(self.program(variant, moves), moves), variant)
            for variant, moves in self.passes()
            if variant in self._jobs
        ]
        return measures, updates

    def _launch(self, kernel: Any, variant: Variant) -> Launch:
        job, work = self._jobs[variant]
        bounds = map(ctypes.c_int64, (0, work, GRAIN))
        return partial(
            parallel_for, *bounds, *map(ctypes.c_void_p, (kernel.address, job.ctypes.data))
        )

    def _cut(self, indices: list[int]) -> NDArray[Any]:
        """Cuts rows into chunks, whose bounds depend on nothing but the rows' sizes."""
        sizes = np.array([self.rows[i].weight.numel() for i in indices], np.int64)
        groups = np.array([self.rows[i].group for i in indices], np.int64)
        counts = -(-sizes // CHUNK_SIZE)
        owner = np.repeat(np.arange(len(indices)), counts)
        chunks = np.zeros(len(owner), kernels.CHUNK)
        chunks["row"] = np.array(indices)[owner]
        chunks["start"] = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * CHUNK_SIZE
        chunks["stop"] = np.minimum(chunks["start"] + CHUNK_SIZE, sizes[owner])
        chunks["addresses"] = _address_of_rows(self._addresses, chunks["row"])
        chunks["scalars"] = _address_of_rows(self.inputs.scalars, groups[owner])
        chunks["counters"] = _address_of_rows(self.inputs.counters, chunks["row"])
        chunks["position"] = _cost(chunks).cumsum() - _cost(chunks)
        return chunks

    def _job(self, chunks: NDArray[Any]) -> NDArray[Any]:
        job = np.zeros(1, kernels.JOB)
        job["chunks"], job["chunk_count"] = chunks.ctypes.data, len(chunks)
        job["rows"] = len(self.inputs.steps)
        job["gradients"] = self.inputs.gradient_addresses.ctypes.data
        job["statistics"] = self._statistics.ctypes.data
        job["norm"] = ctypes.addressof(self._norm)
        job["unscale"] = self.inputs.unscale.ctypes.data
        return job


def _cost(chunks: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(chunks["stop"] - chunks["start"] + CHUNK_OVERHEAD)


def _address_of_rows(matrix: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return matrix.ctypes.data + rows * matrix.strides[0]
