"""The back end for any device and any layout: each instruction is one torch operation."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels.element import GRADIENT, upcast
from gradstep.kernels.executor import Executor
from gradstep.kernels.trace import Program

Operations = dict[str, Callable[..., Any]]

_OPERATORS: Operations = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
}
_ON_SCALARS: Operations = _OPERATORS | {"sqrt": np.sqrt, "where": np.where}
_ON_TENSORS: Operations = _OPERATORS | {"sqrt": torch.sqrt, "where": torch.where}


class EagerExecutor(Executor):
    @torch.no_grad()
    def measure(self) -> tuple[float, NDArray[np.float64]]:
        gradients = self.inputs.gradients
        found = {i: g for i in self.rows if (g := gradients[i]) is not None and g.numel()}
        statistics = np.zeros((len(gradients), 3))
        if found:
            relative = torch.stack([_relative_sums(g) for g in found.values()]).cpu().double()
            squares, total, largest = relative.unbind(1)
            absolute = [squares.sqrt() * largest, total * largest, largest]
            statistics[list(found)] = torch.stack(absolute, 1).numpy()
        return math.hypot(*statistics[:, 0]), statistics

    @torch.no_grad()
    def update(self, norm: float | Tensor) -> None:
        norm, inputs = float(norm), self.inputs
        if not math.isfinite(norm):
            return
        evaluated: dict[tuple[int, int, float], dict[int, Any]] = {}
        for variant, moves in self.passes():
            program = self.program(variant, moves)
            for index in self.variants[variant]:
                row, step, gradient = self.rows[index], inputs.steps[index], inputs.gradients[index]
                if (gradient is not None) != moves:
                    continue
                if (key := (id(program), row.group, step)) not in evaluated:
                    leaves = {"norm": norm, "unscale": inputs.unscale[0], "step": step}
                    evaluated[key] = _evaluate_scalars(program, inputs.scalars[row.group], leaves)
                columns = [*row.tensors]
                columns[GRADIENT] = gradient
                _run(program, dict(evaluated[key]), columns, row.weight.device)


def _relative_sums(gradient: Tensor) -> Tensor:
    """Sums of squares and of magnitudes, relative to the largest so that neither overflows."""
    magnitudes = upcast(gradient).abs()
    largest = magnitudes.max()
    relative = magnitudes / torch.where(largest > 0, largest, 1)
    return torch.stack([relative.square().sum(), relative.sum(), largest])


@np.errstate(all="ignore")  # a branch that `where` does not take may divide by zero
def _evaluate_scalars(
    program: Program, scalars: NDArray[np.float64], leaves: dict[str, float]
) -> dict[int, Any]:
    values: dict[int, Any] = {}
    for i, (op, operands, literal, per_element, _) in enumerate(program.instructions):
        if op == "scalar":
            values[i] = scalars[literal]
        elif op == "constant" or op in leaves:
            values[i] = np.float64(leaves.get(op, literal))
        elif not per_element:
            values[i] = _ON_SCALARS[op](*(values[j] for j in operands))
    return {i: value.item() for i, value in values.items()}


def _run(
    program: Program, values: dict[int, Any], columns: list[Tensor | None], device: torch.device
) -> None:
    def as_tensor(x: Any) -> Tensor:
        dtype = torch.bool if isinstance(x, bool) else program.work
        return x if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device)

    results = {result for _, result in program.stores}
    last_use = {j: i for i, step in enumerate(program.instructions) for j in step.operands}
    for i, (op, operands, literal, per_element, _) in enumerate(program.instructions):
        if not per_element:
            continue
        arguments = [values[j] for j in operands]
        if op == "load":
            # A result is copied, since its column may be overwritten before it is stored.
            column = columns[literal]
            values[i] = as_tensor(0.0 if column is None else column).to(
                program.work, copy=i in results
            )
        elif op == "round":
            values[i] = arguments[0].to(literal).to(program.work)
        elif op in ("where", "div"):  # with a Python number, torch would round these differently
            values[i] = _ON_TENSORS[op](*map(as_tensor, arguments))
        else:
            values[i] = _ON_TENSORS[op](*arguments)
        for j in {j for j in operands if last_use[j] == i} - results:
            del values[j]
    for index, result in program.stores:
        if (column := columns[index]) is not None:
            column.copy_(as_tensor(values[result]))
