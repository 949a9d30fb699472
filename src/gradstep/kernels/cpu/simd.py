"""The inner loops of the Numba back end, as intrinsics that emit LLVM vector instructions.

Explicit vectors need no fast-math and no alias analysis, reach fp16 and bf16, which Numba has no
types for, and add up in the same order on every CPU and for every dtype.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradstep.kernels.element import GRADIENT, STATE
from gradstep.kernels.trace import COMPARISONS, Instruction, Program

LANES = 16  # LLVM splits this into as many registers as the CPU needs

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED_AS = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: _I16,
}
_METHODS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_METHODS |= {"where": "select"}
_FUNCTIONS = {"sqrt": "sqrt", "abs": "fabs", "pow": "pow"}

# Numba passes only literals to an intrinsic, so a program travels as its key here.
programs: dict[str, Program] = {}


class _Vectors:
    """Emits instructions on vectors of `lanes` numbers of dtype `work`."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, work: torch.dtype) -> None:
        self.builder, self.lanes, self.work = builder, lanes, work
        self.type = self.of(_STORED_AS[work])

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, value: float, element: ir.Type | None = None) -> ir.Value:
        return ir.Constant(self.of(element or self.type.element), [value] * self.lanes)

    def spread(self, scalar: ir.Value) -> ir.Value:
        """Repeats a float64 or a condition, held in a vector of one, in every lane."""
        if scalar.type.element == ir.DoubleType() and self.work is torch.float32:
            scalar = self.builder.fptrunc(scalar, ir.VectorType(ir.FloatType(), 1))
        return self.builder.shuffle_vector(scalar, scalar, self.constant(0, _I32))

    def call(self, name: str, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(self.type, [self.type] * len(arguments))
        symbol = f"llvm.{name}.v{self.lanes}f{8 * self.work.itemsize}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, symbol)
        return self.builder.call(function, arguments)

    def compute(self, instruction: Instruction, operands: list[ir.Value]) -> ir.Value:
        op, builder = instruction.op, self.builder
        if op in COMPARISONS:
            compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return compare(COMPARISONS[op], *operands)
        if op == "round":
            return self.widen(self.narrow(operands[0], instruction.literal), instruction.literal)
        if op in _FUNCTIONS:
            return self.call(_FUNCTIONS[op], *operands)
        return getattr(builder, _METHODS[op])(*operands)

    def widen(self, x: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self.builder
        if dtype is torch.bfloat16:
            bits = builder.shl(builder.zext(x, self.of(_I32)), self.constant(16, _I32))
            x = builder.bitcast(bits, self.of(ir.FloatType()))
        return x if x.type == self.type else builder.fpext(x, self.type)

    def narrow(self, x: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self.builder
        if dtype is not torch.bfloat16:
            return x if dtype is self.work else builder.fptrunc(x, self.of(_STORED_AS[dtype]))
        # Round to nearest, ties to even. The carry could turn a NaN into a number.
        bits, sixteen = builder.bitcast(x, self.of(_I32)), self.constant(16, _I32)
        odd = builder.and_(builder.lshr(bits, sixteen), self.constant(1, _I32))
        rounded = builder.add(builder.add(bits, self.constant(0x7FFF, _I32)), odd)
        is_nan = builder.fcmp_unordered("uno", x, x)
        bits = builder.select(is_nan, self.constant(0x7FC00000, _I32), rounded)
        return builder.trunc(builder.lshr(bits, sixteen), self.of(_I16))

    def load(self, address: ir.Value, index: ir.Value, dtype: torch.dtype) -> ir.Value:
        pointer = self._pointer(address, index, dtype)
        return self.widen(self.builder.load(pointer, align=dtype.itemsize), dtype)

    def store(self, x: ir.Value, address: ir.Value, index: ir.Value, dtype: torch.dtype) -> None:
        pointer = self._pointer(address, index, dtype)
        self.builder.store(self.narrow(x, dtype), pointer, align=dtype.itemsize)

    def fold(self, x: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Combines the lanes pairwise, into a vector of one."""
        while (half := x.type.count // 2) > 0:
            low, high = (
                ir.Constant(ir.VectorType(_I32, half), list(range(first, first + half)))
                for first in (0, half)
            )
            shuffle = self.builder.shuffle_vector
            x = combine(shuffle(x, x, low), shuffle(x, x, high))
        return x

    def _pointer(self, address: ir.Value, index: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder, element = self.builder, _STORED_AS[dtype]
        first = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
        return builder.bitcast(first, self.of(element).as_pointer())


def _spans(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, lanes: int
) -> list[tuple[int, ir.Value, ir.Value]]:
    """Whole vectors, then the remaining elements one by one, so that nothing is read past stop."""
    middle = builder.sub(stop, builder.urem(builder.sub(stop, start), _I64(lanes)))
    return [(lanes, start, middle), (1, middle, stop)]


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
    typing_context: Any, dtype_name: Any, address: Any, start: Any, stop: Any, factor: Any
) -> Any:
    """The sum of squares, sum and maximum of `abs(factor * x)` over a span, in float64."""
    dtype = getattr(torch, dtype_name.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        _, address, start, stop, factor = arguments
        one = _Vectors(builder, 1, torch.float64)
        factor = builder.bitcast(factor, one.type)

        def larger(a: ir.Value, b: ir.Value) -> ir.Value:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        combines = builder.fadd, builder.fadd, larger
        totals = [one.constant(0.0)] * 3
        for lanes, first, last in _spans(builder, start, stop, LANES):
            vectors = _Vectors(builder, lanes, torch.float64)
            cells = [cgutils.alloca_once_value(builder, vectors.constant(0.0)) for _ in totals]
            with cgutils.for_range_slice(builder, first, last, _I64(lanes)) as (index, _):
                x = vectors.call("fabs", vectors.load(address, index, dtype))
                if dtype is torch.float64:  # no narrower dtype's square can leave the range
                    x = builder.fmul(x, vectors.spread(factor))
                terms = builder.fmul(x, x), x, x
                for cell, combine, term in zip(cells, combines, terms, strict=True):
                    builder.store(combine(term, builder.load(cell)), cell)
            totals = [
                combine(vectors.fold(builder.load(cell), combine), total)
                for cell, combine, total in zip(cells, combines, totals, strict=True)
            ]
        results = [builder.extract_element(total, _I32(0)) for total in totals]
        return context.make_tuple(builder, signature.return_type, results)

    arguments = dtype_name, types.int64, types.int64, types.int64, types.float64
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
        row = builder.inttoptr(row, _I64.as_pointer())
        addresses = [builder.load(builder.gep(row, [_I64(i)])) for i in range(len(program.dtypes))]
        addresses[GRADIENT] = gradient
        norm, unscale = cgutils.unpack_tuple(builder, numbers)
        leaves = {"norm": norm, "unscale": unscale, "scalar": scalars, "counter": counters}
        known = _emit_scalars(builder, program, leaves)
        for lanes, first, last in _spans(builder, start, stop, LANES):
            vectors = _Vectors(builder, lanes, program.work)
            values = {i: vectors.spread(scalar) for i, scalar in known.items()}
            with cgutils.for_range_slice(builder, first, last, _I64(lanes)) as (index, _):
                _emit_elements(vectors, program, values, addresses, index)

    return types.void(key, places, numbers, types.int64, types.int64), emit


def _emit_scalars(
    builder: ir.IRBuilder, program: Program, leaves: dict[str, ir.Value]
) -> dict[int, ir.Value]:
    one = _Vectors(builder, 1, torch.float64)
    values = {}
    for i, instruction in enumerate(program.instructions):
        if instruction.op == "constant":
            values[i] = one.constant(instruction.literal)
        elif instruction.op in ("scalar", "counter"):
            values[i] = one.load(leaves[instruction.op], _I64(instruction.literal), torch.float64)
        elif instruction.op in leaves:
            values[i] = builder.bitcast(leaves[instruction.op], one.type)
        elif not instruction.per_element:
            values[i] = one.compute(instruction, [values[j] for j in instruction.operands])
    return values


def _emit_elements(
    vectors: _Vectors,
    program: Program,
    values: dict[int, ir.Value],
    addresses: list[ir.Value],
    index: ir.Value,
) -> None:
    builder = vectors.builder

    def if_stored(column: int) -> Any:
        """A state that is not stored reads as zero. Whether it is must not need a new kernel."""
        present = builder.icmp_unsigned("!=", addresses[column], _I64(0))
        return builder.if_then(present if column >= STATE else cgutils.true_bit)

    for i, instruction in enumerate(program.instructions):
        if instruction.op == "load":
            column = instruction.literal
            cell = cgutils.alloca_once_value(builder, vectors.constant(0.0))
            with if_stored(column):
                builder.store(vectors.load(addresses[column], index, program.dtypes[column]), cell)
            values[i] = builder.load(cell)
        elif instruction.per_element:
            values[i] = vectors.compute(instruction, [values[j] for j in instruction.operands])
    for column, result in program.stores:
        with if_stored(column):
            vectors.store(values[result], addresses[column], index, program.dtypes[column])
