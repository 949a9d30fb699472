"""The back end for any device and any layout: each instruction is one torch operation."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels import sparse
from gradstep.kernels.element import GRADIENT, WEIGHT, upcast
from gradstep.kernels.executor import Executor, Inputs, Launch, Row
from gradstep.kernels.interpreter import evaluate_scalars, run


class EagerExecutor(Executor):
    def measure(self) -> tuple[float, NDArray[np.float64]]:
        return self._measure({i: self.inputs.gradients[i] for i in self.rows})

    def launches(self, norm: float | Tensor) -> list[Launch]:
        norm = float(norm)
        return [partial(self._update, norm)] if norm <= self.inputs.limit[0] else []

    def _measure(self, gradients: dict[int, Tensor | None]) -> tuple[float, NDArray[np.float64]]:
        found = {i: g for i, g in gradients.items() if g is not None and g.numel()}
        statistics = np.zeros((len(self.inputs.steps), 3))
        if found:
            relative = torch.stack([_relative_sums(g) for g in found.values()]).cpu().double()
            squares, total, largest = relative.unbind(1)
            absolute = [squares.sqrt() * largest, total * largest, largest]
            statistics[list(found)] = torch.stack(absolute, 1).numpy()
        return math.hypot(*statistics[:, 0]), statistics

    @torch.no_grad()
    def _update(self, norm: float) -> None:
        inputs, evaluated = self.inputs, dict[tuple[int, int, bytes], dict[int, Any]]()
        for variant, moves in self.passes():
            program = self.program(variant, moves)
            for index in self.variants[variant]:
                row, gradient = self.rows[index], inputs.gradients[index]
                if (gradient is not None) != moves:
                    continue
                key = id(program), row.group, inputs.counters[index].tobytes()
                if key not in evaluated:
                    evaluated[key] = evaluate_scalars(
                        program, inputs.leaves(index, row.group, norm)
                    )
                run(program, evaluated[key], [gradient, *row.tensors[WEIGHT:]])


class EagerSparseExecutor(EagerExecutor):
    """For one parameter. It takes out what the gradient stores, updates that, and puts it back."""

    def __init__(self, rows: dict[int, Row], inputs: Inputs) -> None:
        super().__init__(rows, inputs)
        ((self._index, self._row),) = rows.items()
        self._program = self._row.variant.program(upcast(self._row.weight.new_empty(0)).dtype)
        self._summed: Tensor | None = None

    def measure(self) -> tuple[float, NDArray[np.float64]]:
        gradient = self.inputs.sparse_gradients[self._index]
        name, weight = self._row.name, self._row.weight
        self._summed = None if gradient is None else sparse.summed(gradient.to(weight.device), name)
        return self._measure({} if self._summed is None else {self._index: self._summed.values()})

    @torch.no_grad()
    def _update(self, norm: float) -> None:
        summed, self._summed, row = self._summed, None, self._row
        if summed is not None:
            stored = tuple(summed.indices())
            parts: list[Any] = [
                None if tensor is None else tensor[stored] for tensor in row.tensors
            ]
            parts[GRADIENT], leaves = (
                summed.values(),
                self.inputs.leaves(self._index, row.group, norm),
            )
            run(self._program, evaluate_scalars(self._program, leaves), parts)
            for column, _ in self._program.stores:
                if (tensor := row.tensors[column]) is not None:
                    tensor[stored] = parts[column]


def _relative_sums(gradient: Tensor) -> Tensor:
    """Sums of squares and of magnitudes, relative to the largest so that neither overflows."""
    magnitudes = upcast(gradient.detach()).abs()
    largest = magnitudes.max()
    relative = magnitudes / torch.where(largest > 0, largest, 1)
    return torch.stack([relative.square().sum(), relative.sum(), largest])
