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
from gradstep.kernels.cpu import emitter, simd, vectors
from gradstep.kernels.cpu.simd import call, pointer, sum_span, update_span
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
    + [(name, np.int64) for name in ("indices", "width")]  # of a sparse gradient's rows
)

_WORKER = types.void(types.int64, types.int64, types.voidptr)  # what torch_parallel_for calls
_RESCALE = 2.0**600
# Read at import, so that an upgrade under a running process cannot file old code under a new key.
_SOURCES = [
    *map(inspect.getsource, (sys.modules[__name__], emitter, simd, vectors, element, executor))
]


def supports(dtype: torch.dtype) -> bool:
    """An x86 CPU without F16C would need conversion routines that Numba does not link."""
    return dtype is not torch.float16 or "-f16c" not in _cpu()[2].split(",")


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
    return _compile(read_addresses, signature, _fingerprint("addresses"))


@cache
def measure_kernel(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    is_double = dtype is torch.float64

    def measure(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, JOB)[0]
        chunks = carray(pointer(job.chunks), job.chunk_count, CHUNK)
        gradients = carray(pointer(job.gradients), job.rows, np.int64)
        for i in range(job.chunk_count):
            chunk = chunks[i]
            if not begin <= chunk.position < end:
                continue
            gradient = gradients[chunk.row]
            stop = chunk.stop if gradient else chunk.start
            factor = 1.0
            squares, chunk.sum_abs, chunk.max_abs = sum_span(
                name, gradient, chunk.start, stop, factor
            )
            if is_double and not 1e-150 < chunk.max_abs < 1e150:
                factor = 1 / _RESCALE if chunk.max_abs > 1 else _RESCALE
                squares = sum_span(name, gradient, chunk.start, stop, factor)[0]
            chunk.norm = math.sqrt(squares) / factor

    return _compile(measure, _WORKER, _fingerprint(name))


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

    return _compile(total, types.float64(types.voidptr), _fingerprint("total"))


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

    return _compile(update, _WORKER, key)


@cache
def sparse_update_kernel(program: Program) -> Any:
    """Updates the stored rows of one parameter, whose gradients lie one after the other."""
    key, itemsize = _fingerprint(repr((program, "sparse"))), program.work.itemsize
    simd.programs[key] = program

    def update(begin: int, end: int, context: Any) -> None:
        job = carray(context, 1, JOB)[0]
        chunk = carray(pointer(job.chunks), 1, CHUNK)[0]
        gradient = carray(pointer(job.gradients), job.rows, np.int64)[chunk.row]
        indices, width = carray(pointer(job.indices), end, np.int64), job.width
        norm = carray(pointer(job.norm), 1, np.float64)[0]
        unscale = carray(pointer(job.unscale), 1, np.float64)[0]
        for i in range(begin, end):
            start = indices[i] * width
            shifted = gradient + (i * width - start) * itemsize  # as if it were dense
            addresses = shifted, chunk.addresses, chunk.scalars, chunk.counters
            update_span(key, addresses, (norm, unscale), start, start + width)

    return _compile(update, _WORKER, key)


def _compile(function: Callable[..., Any], signature: Any, fingerprint: str) -> Any:
    # Numba names cache files after the function. With one file for each kernel, an edited rule
    # never meets stale code, and processes that fill the cache at once write the same bytes.
    function.__qualname__ = f"{function.__name__}_{fingerprint}"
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
