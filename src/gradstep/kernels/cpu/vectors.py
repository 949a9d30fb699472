"""LLVM vector instructions for each operation of a program.

Explicit vectors need no fast-math and no alias analysis, reach fp16 and bf16, which Numba has no
types for, and add up in the same order on every CPU and for every dtype.
"""

from collections.abc import Callable

import torch
from llvmlite import ir
from numba.core import cgutils

from gradstep.kernels.trace import COMPARISONS, Instruction

LANES = 16  # LLVM splits this into as many registers as the CPU needs

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_STORED_AS = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: _I16,
    torch.int8: _I8,
    torch.uint8: _I8,
}
_METHODS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_METHODS |= {"where": "select"}
_FUNCTIONS = {"sqrt": "sqrt", "abs": "fabs", "pow": "pow", "floor": "floor"}


class Vectors:
    """Emits instructions on vectors of `lanes` numbers of dtype `work`."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, work: torch.dtype) -> None:
        self.builder, self.lanes, self.work = builder, lanes, work
        self.type, self._integers = (
            self.of(_STORED_AS[work]),
            self.of(ir.IntType(8 * work.itemsize)),
        )

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, value: float, element: ir.Type | None = None) -> ir.Value:
        return ir.Constant(self.of(element or self.type.element), [value] * self.lanes)

    def spread(self, scalar: ir.Value) -> ir.Value:
        """Repeats a number or a condition, held in a vector of one, in every lane."""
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
        if op == "ulps":
            a, b = (builder.bitcast(x, self._integers) for x in operands)
            return builder.sitofp(builder.sub(a, b), self.type)
        if op == "nudge":
            bits = builder.bitcast(operands[0], self._integers)
            return builder.bitcast(
                builder.add(bits, builder.fptosi(operands[1], self._integers)), self.type
            )
        if op in _FUNCTIONS:
            return self.call(_FUNCTIONS[op], *operands)
        return getattr(builder, _METHODS[op])(*operands)

    def widen(self, x: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self.builder
        if not dtype.is_floating_point:
            extend = builder.sext if dtype.is_signed else builder.zext
            return builder.sitofp(extend(x, self.of(_I32)), self.type)
        if dtype is torch.bfloat16:
            bits = builder.shl(builder.zext(x, self.of(_I32)), self.constant(16, _I32))
            x = builder.bitcast(bits, self.of(ir.FloatType()))
        return x if x.type == self.type else builder.fpext(x, self.type)

    def narrow(self, x: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self.builder
        if not dtype.is_floating_point:
            return builder.trunc(builder.fptosi(x, self.of(_I32)), self.of(_I8))
        if dtype is not torch.bfloat16:
            return x if dtype is self.work else builder.fptrunc(x, self.of(_STORED_AS[dtype]))
        # To nearest, ties to even. The only NaNs here were bf16 before, so no carry reaches them.
        bits, sixteen = builder.bitcast(x, self.of(_I32)), self.constant(16, _I32)
        odd = builder.and_(builder.lshr(bits, sixteen), self.constant(1, _I32))
        rounded = builder.add(builder.add(bits, self.constant(0x7FFF, _I32)), odd)
        return builder.trunc(builder.lshr(rounded, sixteen), self.of(_I16))

    def load(self, address: ir.Value, index: ir.Value, dtype: torch.dtype) -> ir.Value:
        pointer = self._pointer(address, index, dtype)
        return self.widen(self.builder.load(pointer, align=dtype.itemsize), dtype)

    def prefetch(self, address: ir.Value, index: ir.Value, dtype: torch.dtype, level: int) -> None:
        """Asks for a vector to be brought into that cache. Beyond the tensor it does no harm."""
        builder, byte = self.builder, _I8.as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [byte, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        first = builder.bitcast(self._pointer(address, index, dtype), byte)
        for line in range(0, self.lanes * dtype.itemsize if self.lanes > 1 else 0, 64):
            builder.call(hint, [builder.gep(first, [_I64(line)]), *map(_I32, (0, 4 - level, 1))])

    def store(self, x: ir.Value, address: ir.Value, index: ir.Value, dtype: torch.dtype) -> None:
        pointer = self._pointer(address, index, dtype)
        self.builder.store(self.narrow(x, dtype), pointer, align=dtype.itemsize)

    def larger(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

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


def spans(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, lanes: int
) -> list[tuple[int, ir.Value, ir.Value]]:
    """Whole vectors, then the remaining elements one by one, so that nothing is read past stop."""
    middle = builder.sub(stop, builder.urem(builder.sub(stop, start), _I64(lanes)))
    return [(lanes, start, middle), (1, middle, stop)]
