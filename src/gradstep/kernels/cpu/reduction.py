"""Emits the loops of pass 1, which add up the magnitudes of a gradient.

A core reads one stream of memory at half of its bandwidth, so four parts of a span are read side by
side. Each lane adds a few terms in the working dtype, and the lanes are joined in float64.
"""

from collections.abc import Iterable

import torch
from llvmlite import ir
from numba.core import cgutils

from gradstep.kernels.cpu.vectors import Vectors
from gradstep.kernels.element import working_dtype

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_STREAMS, _LANES, _TERMS = 4, 8, 32


class _Totals:
    """For each lane, a sum of squares, a sum and a maximum."""

    def __init__(self, builder: ir.IRBuilder, lanes: int, work: torch.dtype) -> None:
        self._builder, self.vectors = builder, Vectors(builder, lanes, work)
        self._combines = builder.fadd, builder.fadd, self.vectors.larger
        zero = self.vectors.constant(0.0)
        self._cells = [cgutils.alloca_once_value(builder, zero) for _ in self._combines]

    def add(self, terms: Iterable[ir.Value]) -> None:
        for cell, combine, term in zip(self._cells, self._combines, terms, strict=True):
            self._builder.store(combine(term, self._builder.load(cell)), cell)

    def values(self) -> list[ir.Value]:
        return list(map(self._builder.load, self._cells))

    def folded(self) -> list[ir.Value]:
        return list(map(self.vectors.fold, self.values(), self._combines))


def sum_magnitudes(
    builder: ir.IRBuilder,
    dtype: torch.dtype,
    address: ir.Value,
    start: ir.Value,
    stop: ir.Value,
    ahead: ir.Value,
    factor: ir.Value,
) -> list[ir.Value]:
    """The sum of squares, sum and maximum of `abs(factor * x)` over a span.

    It prefetches what lies `ahead` elements further on.
    """
    factor, work = builder.bitcast(factor, ir.VectorType(ir.DoubleType(), 1)), working_dtype(dtype)

    def take(totals: _Totals, index: ir.Value) -> None:
        vectors = totals.vectors
        x = vectors.call("fabs", vectors.load(address, index, dtype))
        x = builder.fmul(x, vectors.spread(factor))
        totals.add((builder.fmul(x, x), x, x))

    rounds = builder.udiv(builder.sub(stop, start), _I64(_STREAMS * _LANES))
    part = builder.mul(rounds, _I64(_LANES))
    starts = [builder.add(start, builder.mul(part, _I64(k))) for k in range(_STREAMS + 1)]
    wide, run = _Totals(builder, _LANES, torch.float64), _I64(_TERMS * _LANES)
    with cgutils.for_range_slice(builder, _I64(0), part, run) as (first, _):
        last = builder.add(first, run)
        last = builder.select(builder.icmp_signed("<", last, part), last, part)
        streams = [_Totals(builder, _LANES, work) for _ in range(_STREAMS)]
        with cgutils.for_range_slice(builder, first, last, _I64(_LANES)) as (offset, _):
            for stream, begin in zip(streams, starts, strict=False):
                index = builder.add(begin, offset)
                stream.vectors.prefetch(address, builder.add(index, ahead), dtype, 2)
                take(stream, index)
        for stream in streams:
            wide.add(wide.vectors.widen(x, work) for x in stream.values())
    whole = _Totals(builder, 1, torch.float64)
    whole.add(wide.folded())
    with cgutils.for_range_slice(builder, starts[-1], stop, _I64(1)) as (index, _):
        take(whole, index)
    return [builder.extract_element(total, _I32(0)) for total in whole.values()]
