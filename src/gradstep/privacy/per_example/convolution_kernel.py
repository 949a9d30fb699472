"""Example gradients of a convolution on the CPU, from patches that are read where they lie.

With few channels, copying the patches out for a matrix product takes several times as long as the
product. Here a patch is a table of offsets, so one loop serves any rank, stride and dilation.
"""

import ctypes
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels.cpu.executor import parallel_for
from gradstep.kernels.cpu.loops import cached
from gradstep.kernels.cpu.simd import pointer

# A tile of the result stays in registers: a vector of filters for each of a few taps.
FILTERS, TAPS = 16, 8
_GRAIN = 2**20  # the least work, in multiplications, that pays for waking another thread

_JOB = np.dtype(
    [(name, np.int64) for name in ("rows", "images", "taps", "positions", "result", "only_squares")]
    + [(name, np.int64) for name in ("filters", "pixels", "tap_count", "position_count")]
)

Offsets = NDArray[np.int64]


def correlate(
    rows: Tensor, images: Tensor, taps: Offsets, positions: Offsets, only_squares: bool = False
) -> Tensor:
    """result[i, f, t] = the sum over p of rows[i, f, p] * images[i, taps[t] + positions[p]].

    With `only_squares`, each result[i] stays in the cache and gives way to its sum of squares.
    """
    (count, filters, length), pixels = rows.shape, images.shape[1]
    if (
        not all(x.is_cpu and x.dtype is torch.float32 for x in (rows, images))
        or (images.shape, positions.shape) != ((count, pixels), (length,))
        or min(taps.min(), positions.min()) < 0
        or int(taps.max()) + int(positions.max()) >= pixels
    ):
        raise ValueError("the patches do not lie within float32 images on the CPU")
    # Whole tiles need no edge cases. The spare taps read offset 0, and are cut off.
    padded = np.zeros(len(taps) + -len(taps) % TAPS, np.int64)
    padded[: len(taps)] = taps
    result = rows.new_empty((count,) if only_squares else (count, filters, len(taps)))
    arrays = [x.contiguous().numpy() for x in (rows, images)]
    arrays += [padded, positions.astype(np.int64), result.numpy()]
    sizes = filters, pixels, len(taps), length
    job = np.array([(*(x.ctypes.data for x in arrays), only_squares, *sizes)], _JOB)
    bounds = 0, count, 1 + _GRAIN // (1 + math.prod(rows.shape[1:]) * len(taps))
    addresses = _kernel().address, job.ctypes.data
    parallel_for(*map(ctypes.c_int64, bounds), *map(ctypes.c_void_p, addresses))
    return result


@cache
def _kernel() -> Any:
    signature = types.void(types.int64, types.int64, types.voidptr)
    return cached(cfunc, _correlate, signature, fastmath={"reassoc", "contract"})


def _correlate(begin: int, end: int, context: Any) -> None:
    job = carray(context, 1, _JOB)[0]
    length, size = job.position_count, job.tap_count
    width = size + -size % TAPS
    rows = carray(pointer(job.rows), (end, job.filters, length), np.float32)
    images = carray(pointer(job.images), (end, job.pixels), np.float32)
    taps = carray(pointer(job.taps), width, np.int64)
    positions = carray(pointer(job.positions), length, np.int64)
    squares = carray(pointer(job.result), end, np.float32)
    result = carray(pointer(job.result), (end, job.filters, size), np.float32)
    vectors, tiles = np.zeros((length, FILTERS), np.float32), np.empty((FILTERS, width), np.float32)
    for i in range(begin, end):
        total = np.float32(0)
        for first in range(0, job.filters, FILTERS):
            lanes = min(FILTERS, job.filters - first)
            for lane in range(lanes):
                for p in range(length):
                    vectors[p, lane] = rows[i, first + lane, p]
            for tap in range(0, width, TAPS):
                _fill_tile(tiles[0, tap:], width, vectors, images[i], taps[tap:], positions)
            for lane in range(lanes):
                if job.only_squares:
                    for tap in range(size):
                        total += tiles[lane, tap] * tiles[lane, tap]
                else:
                    for tap in range(size):
                        result[i, first + lane, tap] = tiles[lane, tap]
        if job.only_squares:
            squares[i] = total


@intrinsic
def _fill_tile(
    typing_context: Any,
    tile: Any,
    stride: Any,
    vectors: Any,
    image: Any,
    taps: Any,
    positions: Any,
) -> Any:
    """Writes FILTERS rows, `stride` apart, of TAPS sums each, from the start of `tile`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        tile, stride, vectors, image, taps, positions = (
            context.make_array(kind)(context, builder, x) if isinstance(kind, types.Array) else x
            for kind, x in zip(signature.args, arguments, strict=True)
        )
        index, vector = ir.IntType(64), ir.VectorType(ir.FloatType(), FILTERS)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{FILTERS}f32"
        )

        def at(array: Any, offset: ir.Value, kind: ir.Type) -> ir.Value:
            return builder.bitcast(builder.gep(array, [offset]), kind.as_pointer())

        def pick(a: ir.Value, b: ir.Value, lanes: Any) -> ir.Value:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
            return builder.shuffle_vector(a, b, mask)

        offsets = (builder.load(at(taps.data, index(t), index)) for t in range(TAPS))
        starts = [builder.gep(image.data, [offset]) for offset in offsets]
        cells = [cgutils.alloca_once_value(builder, vector(None)) for _ in starts]
        with cgutils.for_range(builder, positions.nitems) as loop:
            offset = builder.load(at(positions.data, loop.index, index))
            row = at(vectors.data, builder.mul(loop.index, index(FILTERS)), vector)
            filters = builder.load(row, align=4)
            for start, cell in zip(starts, cells, strict=True):
                pixel = builder.load(at(start, offset, ir.VectorType(vector.element, 1)), align=4)
                terms = filters, pick(pixel, pixel, [0] * FILTERS), builder.load(cell)
                builder.store(builder.call(multiply_add, terms), cell)

        # Interleaving the first half of the vectors with the second, over and over, transposes.
        sums = [builder.load(cell) for cell in cells]
        while (half := len(sums) // 2) > 0:
            count = sums[0].type.count
            lanes = [lane + side for lane in range(count) for side in (0, count)]
            sums = [pick(a, b, lanes) for a, b in zip(sums[:half], sums[half:], strict=True)]
        for f in range(FILTERS):
            row = pick(sums[0], sums[0], range(f * TAPS, (f + 1) * TAPS))
            builder.store(row, at(tile.data, builder.mul(stride, index(f)), row.type), align=4)

    return types.void(tile, types.int64, vectors, image, taps, positions), emit
