"""The inner loops of the Numba back end, as intrinsics that emit LLVM."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradstep.kernels.cpu.emitter import Emitter
from gradstep.kernels.cpu.reduction import sum_magnitudes
from gradstep.kernels.cpu.vectors import LANES, Vectors
from gradstep.kernels.element import GRADIENT
from gradstep.kernels.trace import Program

_I64 = ir.IntType(64)

# Numba passes only literals to an intrinsic, so a program travels as its key here.
programs: dict[str, Program] = {}


@intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


@intrinsic
def call(typing_context: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address. It takes a tuple of words, and returns one."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        words = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(_I64, [_I64] * len(words))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return types.int64(types.int64, arguments), emit


@intrinsic(prefer_literal=True)
def sum_span(
    typing_context: Any,
    dtype_name: Any,
    address: Any,
    start: Any,
    stop: Any,
    ahead: Any,
    factor: Any,
) -> Any:
    """The sum of squares, sum and maximum of `abs(factor * x)` over a span."""
    dtype = getattr(torch, dtype_name.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        results = sum_magnitudes(builder, dtype, *arguments[1:])
        return context.make_tuple(builder, signature.return_type, results)

    arguments = dtype_name, *[types.int64] * 4, types.float64
    return types.UniTuple(types.float64, 3)(*arguments), emit


@intrinsic(prefer_literal=True)
def update_span(
    typing_context: Any, key: Any, places: Any, numbers: Any, start: Any, stop: Any
) -> Any:
    """Runs a program over a span.

    `places` are the addresses of the gradient, of the row's other addresses, of its group's scalars
    and of its counters. `numbers` are the norm and the factor that unscales.
    """
    program = programs[key.literal_value]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        _, places, numbers, start, stop = arguments
        gradient, row, scalars, counters = cgutils.unpack_tuple(builder, places)
        addresses = _addresses(builder, row, program)
        addresses[GRADIENT] = gradient
        norm, unscale = cgutils.unpack_tuple(builder, numbers)
        leaves = {"norm": norm, "unscale": unscale, "scalar": scalars, "counter": counters}
        Emitter(builder, program, addresses, leaves).span(start, stop)

    return types.void(key, places, numbers, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def prefetch_span(typing_context: Any, key: Any, row: Any, start: Any, stop: Any) -> Any:
    """Asks for what a program will store into. `row` is where the addresses of its columns are."""
    program = programs[key.literal_value]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        _, row, start, stop = arguments
        addresses, vectors = (
            _addresses(builder, row, program),
            Vectors(builder, LANES, program.work),
        )
        with cgutils.for_range_slice(builder, start, stop, _I64(LANES)) as (index, _):
            for column, _ in program.stores:
                vectors.prefetch(addresses[column], index, program.dtypes[column], 2)

    return types.void(key, *[types.int64] * 3), emit


def _addresses(builder: ir.IRBuilder, row: ir.Value, program: Program) -> list[ir.Value]:
    row = builder.inttoptr(row, _I64.as_pointer())
    return [builder.load(builder.gep(row, [_I64(i)])) for i in range(len(program.dtypes))]
