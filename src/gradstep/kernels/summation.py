"""Adds a backward pass's gradients to running sums, in one launch on the CPU.

torch would make a call for each tensor, and a float32 copy of each half-precision one.
"""

from typing import Any

import torch
from torch import Tensor

from gradstep import ops
from gradstep.compat import dtensor
from gradstep.kernels import backends
from gradstep.kernels.element import GRADIENT, RATE, WEIGHT, Variant, working_dtype
from gradstep.kernels.executor import Row
from gradstep.kernels.rule import Rule
from gradstep.kernels.table import Table
from gradstep.kernels.trace import Program, Value, record


def _add(total: Value, term: Value, *, lr: Value, keeps: Value) -> Value:
    return ops.where(keeps, total, 0) + lr * term


class _Sum(Variant):
    """The sum stands where a weight would. Nothing is clipped, and a NaN stays one."""

    def program(self, gradient_dtype: torch.dtype | None) -> Program:
        total, term = (Value("load", literal=i, column=True) for i in (WEIGHT, GRADIENT))
        ratio, keeps = (Value("scalar", literal=i) for i in (RATE, RATE + 1))
        work = working_dtype(self.dtype)
        stores = {WEIGHT: _add(total, term, lr=ratio, keeps=keeps)}
        return record(stores, (gradient_dtype or work, work), work)

    def storage(self) -> tuple[tuple[torch.dtype, ...], range]:  # type: ignore[override]
        return (working_dtype(self.dtype),) * 2, range(0)


_RULE = Rule.read(_add, {})


class Summation:
    def __init__(self, table: Table, count: int) -> None:
        self._table, self._present = table, [True] * count

    @classmethod
    def of(cls, sums: list[Tensor], parameters: list[Tensor], backend: str) -> "Summation | None":
        """None where torch's own operations serve better."""
        names = {backends.resolve(backend, device) for device in {x.device for x in sums}}
        if names != {"numba"} or dtensor.any_sharded(sums):
            return None
        rows = [
            Row("a parameter", 0, _Sum(_RULE, (), p.dtype, False), (None, total), dormant=False)
            for total, p in zip(sums, parameters, strict=True)
        ]
        return cls(Table(rows, (1, RATE + 2), backend), len(rows))

    def add(self, terms: list[Any], ratio: float, keeps: bool, borrowed: bool) -> bool:
        """Each sum becomes `ratio` times its term, plus what it was if it `keeps` that.

        Returns False, and does nothing, if a sum is no longer the tensor that it was.
        """
        table = self._table
        if is_ready := table.unchanged():
            table.set_scalars([0.0, 0.0, ratio, float(keeps)], 1.0, 1.0)
            table.bind(terms, self._present, borrowed)
            table.update(0.0, bool)
        return is_ready
