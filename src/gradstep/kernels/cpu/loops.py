"""The loops over chunks that Numba compiles, and keeps on disk."""

import hashlib
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from gradstep.kernels import element, executor
from gradstep.kernels.cpu import emitter, reduction, simd, vectors
from gradstep.kernels.cpu.simd import call, pointer, prefetch_span, sum_span, update_span
from gradstep.kernels.executor import MAX_ABS, NORM, SUM_ABS
from gradstep.kernels.trace import Program

# A piece of one tensor, and what pass 1 found in it. Threads divide the chunks by `position`.
CHUNK = np.dtype(
    [(name, np.int64) for name in ("position", "row", "start", "stop")]
    + [(name, np.int64) for name in ("addresses", "scalars", "counters")]
    + [(name, np.float64) for name in ("norm", "sum_abs", "max_abs")]
)
# What a kernel is handed: the addresses and lengths of the arrays that it works on.
JOB = np.dtype(
    [(name, np.int64) for name in ("chunks", "chunk_count", "rows", "gradients")]
    + [(name, np.int64) for name in ("statistics", "norm", "unscale")]
    + [(name, np.int64) for name in ("stored", "count", "width")]  # of a sparse gradient's rows
)
# A distinct row of a sparse gradient, and the address of its values.
STORED = np.dtype([("index", np.int64), ("values", np.int64)])

_WORKER = types.void(types.int64, types.int64, types.voidptr)  # what torch_parallel_for calls
# Read at import, so that an upgrade under a running process cannot file old code under a new key.
_MODULES = sys.modules[__name__], emitter, reduction, simd, vectors, element, executor
_SOURCES = list(map(inspect.getsource, _MODULES))


@cache
def address_kernel() -> Any:
    def read_addresses(tensors: int, context: Any) -> None:
        """`context` holds `PyList_GetItem`, `data_ptr`, a count, and room for so many results."""
        head = carray(context, 3, np.int64)
        get_item, data_ptr, count = head[0], head[1], head[2]
        words = carray(context, 3 + count, np.int64)
        for i in range(count):
            words[3 + i] = call(data_ptr, (call(get_item, (tensors, i)),))

    signature = types.void(types.int64, types.voidptr)
    return compile_kernel(read_addresses, signature)


@cache
def measure_kernel(dtype: torch.dtype, is_sparse: bool = False) -> Any:
    name = str(dtype).removeprefix("torch.")
    # Beyond `safe` and its inverse, squares could leave the range, so we add them again, rescaled.
    safe, rescale = (2.0**450, 2.0**600) if dtype is torch.float64 else (2.0**40, 2.0**88)

    def measure(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, JOB)[0]
        chunks = carray(pointer(job.chunks), job.chunk_count, CHUNK)
        gradients = carray(pointer(job.gradients), job.rows, np.int64)

        def sums(i: int, factor: float) -> Any:
            if is_sparse:
                squares = total = largest = 0.0
                for row in carray(pointer(job.stored), job.count, STORED):
                    found = sum_span(name, row.values, 0, job.width, job.width, factor)
                    squares, total = squares + found[0], total + found[1]
                    largest = max(largest, found[2])
                return squares, total, largest
            chunk = chunks[i]
            stop = chunk.stop if gradients[chunk.row] else chunk.start
            goes_on = i + 1 < len(chunks) and chunks[i + 1].row == chunk.row
            ahead = stop - chunk.start if goes_on else 0
            return sum_span(name, gradients[chunk.row], chunk.start, stop, ahead, factor)

        for i in range(len(chunks)):
            if begin <= chunks[i].position < end:
                (squares, total, largest), factor = sums(i, 1.0), 1.0
                if largest != 0 and not 1 / safe < largest < safe:
                    factor = 1 / rescale if largest > 1 else rescale
                    squares, total, _ = sums(i, factor)
                chunks[i].norm = math.sqrt(squares) / factor
                chunks[i].sum_abs, chunks[i].max_abs = total / factor, largest

    return compile_kernel(measure, _WORKER, f"{name} {is_sparse}")


@cache
def total_kernel() -> Any:
    def total(context: Any) -> float:
        """Adds up the chunks in their order, so that the number of threads changes no bit."""
        job = carray(context, 1, JOB)[0]
        chunks = carray(pointer(job.chunks), job.chunk_count, CHUNK)
        statistics = carray(pointer(job.statistics), (job.rows, 3), np.float64)
        norm = 0.0
        for i in range(job.chunk_count):
            chunk = chunks[i]
            row = chunk.row
            norm = math.hypot(norm, chunk.norm)
            if chunk.start == 0:
                statistics[row, NORM] = chunk.norm
                statistics[row, SUM_ABS] = chunk.sum_abs
                statistics[row, MAX_ABS] = chunk.max_abs
            else:
                statistics[row, NORM] = math.hypot(statistics[row, NORM], chunk.norm)
                statistics[row, SUM_ABS] += chunk.sum_abs
                if chunk.max_abs > statistics[row, MAX_ABS]:
                    statistics[row, MAX_ABS] = chunk.max_abs
        return norm

    return compile_kernel(total, types.float64(types.voidptr))


@cache
def update_kernel(program: Program, wants_gradient: bool) -> Any:
    """Updates the rows that have a gradient or else those that have none."""
    key = _fingerprint(repr((program, wants_gradient)))
    simd.programs[key] = program

    def update(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, JOB)[0]
        chunks = carray(pointer(job.chunks), job.chunk_count, CHUNK)
        gradients = carray(pointer(job.gradients), job.rows, np.int64)
        norm = carray(pointer(job.norm), 1, np.float64)[0]
        unscale = carray(pointer(job.unscale), 1, np.float64)[0]
        for i in range(job.chunk_count):
            chunk = chunks[i]
            if begin <= chunk.position < end and (gradients[chunk.row] != 0) == wants_gradient:
                addresses = gradients[chunk.row], chunk.addresses, chunk.scalars, chunk.counters
                update_span(key, addresses, (norm, unscale), chunk.start, chunk.stop)

    return compile_kernel(update, _WORKER, key)


@cache
def sparse_update_kernel(program: Program) -> Any:
    """Updates the stored rows of one parameter."""
    key, itemsize = _fingerprint(repr((program, "sparse"))), program.work.itemsize
    simd.programs[key] = program

    def update(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, JOB)[0]
        chunk = carray(pointer(job.chunks), 1, CHUNK)[0]
        stored, width = carray(pointer(job.stored), job.count, STORED), job.width
        norm = carray(pointer(job.norm), 1, np.float64)[0]
        unscale = carray(pointer(job.unscale), 1, np.float64)[0]
        ahead = 1 + 256 // width  # rows, which lie anywhere, so that the CPU cannot foresee them
        for i in range(begin, end):
            if i + ahead < end:
                later = stored[i + ahead].index * width
                prefetch_span(key, chunk.addresses, later, later + min(width, 256))
            start = stored[i].index * width
            shifted = stored[i].values - start * itemsize  # as if it were dense
            addresses = shifted, chunk.addresses, chunk.scalars, chunk.counters
            update_span(key, addresses, (norm, unscale), start, start + width)

    return compile_kernel(update, _WORKER, key)


def compile_kernel(function: Callable[..., Any], signature: Any, key: str = "") -> Any:
    # Numba names cache files after the function. With one file for each kernel, an edited rule
    # never meets stale code, and processes that fill the cache at once write the same bytes.
    function.__qualname__ = f"{function.__name__}_{_fingerprint(key)}"
    return cached(cfunc, function, signature)


def cached(compiler: Any, function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    compiling = partial(compiler, signature, error_model="numpy", **options)
    with suppress(OSError, RuntimeError):  # nowhere to write, or the disk is full
        try:
            return compiling(cache=True)(function)
        except (EOFError, UnpicklingError):  # a file was cut short, and would stay so for good
            FunctionCache(function).flush()
            return compiling(cache=True)(function)
    return compiling()(function)


def _fingerprint(text: str) -> str:
    return hashlib.sha256(f"{text}{_cpu()}{_SOURCES}".encode()).hexdigest()[:24]


@cache
def _cpu() -> tuple[str, str, str]:
    """The target triple, the CPU's name and its features."""
    return cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]
