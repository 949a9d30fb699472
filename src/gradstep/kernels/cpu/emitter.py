"""Emits a program as loops over a span of elements.

What depends on the largest value in a block has to wait for all of it. So a program with blocks has
phases: each is a loop over one block, and leaves what later ones need on the stack.
"""

import math
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from gradstep.kernels.cpu.vectors import LANES, Vectors, spans
from gradstep.kernels.element import STATE
from gradstep.kernels.trace import BLOCK, COMPARISONS, Program

_I64 = ir.IntType(64)
_LATENCIES = {"sqrt": 14, "div": 11, "round": 8, "load": 8}  # in cycles, roughly
_LONGEST_CHAIN = 50
_AHEAD = 128  # elements. The CPU's own prefetcher stops at the end of each page.


class Emitter:
    def __init__(
        self,
        builder: ir.IRBuilder,
        program: Program,
        addresses: list[ir.Value],
        leaves: dict[str, ir.Value],
    ) -> None:
        self._builder, self._program, self._addresses = builder, program, addresses
        self._one = Vectors(builder, 1, program.work)
        self._uniform = self._scalars(leaves)  # each in a vector of one; later those of a block too
        self._phases = _phases(program)
        crossing = {
            j
            for i, instruction in enumerate(program.instructions)
            for j in instruction.operands
            if self._varies(i) and self._varies(j) and self._phases[j] < self._phases[i]
        }
        # A comparison is made again, which is as quick as loading it.
        self._kept = {
            k: builder.ptrtoint(cgutils.alloca_once(builder, self._one.type.element, BLOCK), _I64)
            for j in crossing
            for k in (
                program.instructions[j].operands if program.instructions[j].is_condition else [j]
            )
            if self._varies(k)
        }

    def span(self, start: ir.Value, stop: ir.Value) -> None:
        """With blocks, `start` is the start of one."""
        builder = self._builder
        if not self._program.scales:
            return self._loops(0, start, stop)
        with cgutils.for_range_slice(builder, start, stop, _I64(BLOCK)) as (first, _):
            end = builder.add(first, _I64(BLOCK))
            end = builder.select(builder.icmp_signed("<", end, stop), end, stop)
            for phase in range(1 + max(self._phases)):
                self._per_block(phase, builder.udiv(first, _I64(BLOCK)))
                self._loops(phase, first, end)

    def _varies(self, i: int) -> bool:
        instruction = self._program.instructions[i]
        return instruction.per_element and not instruction.per_block

    def _scalars(self, leaves: dict[str, ir.Value]) -> dict[int, ir.Value]:
        one, values = Vectors(self._builder, 1, torch.float64), {}
        for i, instruction in enumerate(self._program.instructions):
            if instruction.op == "constant":
                values[i] = one.constant(instruction.literal)
            elif instruction.op in ("scalar", "counter"):
                values[i] = one.load(leaves[instruction.op], _I64(instruction.literal), one.work)
            elif instruction.op in leaves:
                values[i] = self._builder.bitcast(leaves[instruction.op], one.type)
            elif not instruction.per_element:
                values[i] = one.compute(instruction, [values[j] for j in instruction.operands])
        return {i: self._one.spread(value) for i, value in values.items()}

    def _per_block(self, phase: int, block: ir.Value) -> None:
        program, one, values = self._program, self._one, self._uniform
        for i, instruction in enumerate(program.instructions):
            if instruction.op == "scale" and phase == 0:
                values[i] = one.load(self._addresses[instruction.literal], block, program.work)
            elif instruction.per_block and self._phases[i] == phase and i not in values:
                values[i] = one.compute(instruction, [values[j] for j in instruction.operands])
        for column, result in program.stores:
            if column in program.scales and self._phases[result] == phase:
                one.store(values[result], self._addresses[column], block, program.work)

    def _loops(self, phase: int, start: ir.Value, stop: ir.Value) -> None:
        builder, one = self._builder, self._one
        wanted = {
            i: instruction.operands[0]
            for i, instruction in enumerate(self._program.instructions)
            if instruction.op == "block_max" and self._phases[i] == phase + 1
        }
        maxima = dict.fromkeys(wanted, one.constant(-math.inf))
        for lanes, first, last in spans(
            builder, start, stop, 2 * LANES if self._program.scales else LANES
        ):
            vectors = Vectors(builder, lanes, self._program.work)
            values = {i: vectors.spread(value) for i, value in self._uniform.items()}
            cells = {
                i: cgutils.alloca_once_value(builder, vectors.constant(-math.inf)) for i in wanted
            }
            with cgutils.for_range_slice(builder, first, last, _I64(lanes)) as (index, _):
                self._elements(phase, vectors, values, index, builder.sub(index, start))
                for i, cell in cells.items():
                    builder.store(one.larger(values[wanted[i]], builder.load(cell)), cell)
            for i, cell in cells.items():
                maxima[i] = one.larger(vectors.fold(builder.load(cell), one.larger), maxima[i])
        self._uniform.update(maxima)

    def _elements(
        self,
        phase: int,
        vectors: Vectors,
        values: dict[int, ir.Value],
        index: ir.Value,
        offset: ir.Value,
    ) -> None:
        builder, program, addresses = self._builder, self._program, self._addresses

        def if_stored(column: int) -> Any:
            """A state that is not stored reads as zero. That must not need a new kernel."""
            present = builder.icmp_unsigned("!=", addresses[column], _I64(0))
            return builder.if_then(
                present if program.is_optional(column, STATE) else cgutils.true_bit
            )

        def value_of(i: int) -> ir.Value:
            if i not in values:
                instruction, column = program.instructions[i], program.instructions[i].literal
                if self._phases[i] < phase and i in self._kept:
                    values[i] = vectors.load(self._kept[i], offset, program.work)
                elif instruction.op == "load":
                    cell = cgutils.alloca_once_value(builder, vectors.constant(0.0))
                    with if_stored(column):
                        ahead = builder.add(index, _I64(_AHEAD))
                        vectors.prefetch(addresses[column], ahead, program.dtypes[column], 1)
                        builder.store(
                            vectors.load(addresses[column], index, program.dtypes[column]), cell
                        )
                    values[i] = builder.load(cell)
                else:
                    values[i] = vectors.compute(
                        instruction, list(map(value_of, instruction.operands))
                    )
            return values[i]

        for i in range(len(program.instructions)):
            if self._varies(i) and self._phases[i] == phase:
                value_of(i)
                if i in self._kept:
                    vectors.store(values[i], self._kept[i], offset, program.work)
        for column, result in program.stores:
            if column not in program.scales and self._phases[result] == phase:
                with if_stored(column):
                    vectors.store(values[result], addresses[column], index, program.dtypes[column])


def _phases(program: Program) -> list[int]:
    """Long chains are cut too, since a CPU can overlap only the iterations of a short loop."""
    places: list[tuple[int, int]] = []  # the phase, and the cycles into it
    for op, operands, _, per_element, _, per_block in program.instructions:
        phase, cycles = max(map(places.__getitem__, operands), default=(0, 0))
        cycles += _LATENCIES.get(op, 3) if per_element and not per_block else 0
        is_long = bool(program.scales) and cycles > _LONGEST_CHAIN
        is_cut = op == "block_max" or (is_long and op not in ("where", *COMPARISONS))
        places.append((phase + 1, 0) if is_cut else (phase, cycles))
    return [phase for phase, _ in places]
