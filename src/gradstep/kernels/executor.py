"""What a table asks of a back end."""

import struct
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.kernels.element import WEIGHT, Variant, working_dtype
from gradstep.kernels.trace import Program

# The columns of a table's statistics, each of a gradient that is still scaled.
NORM, SUM_ABS, MAX_ABS = range(3)

Statistics = NDArray[np.float64] | Tensor | bytes  # as bytes, they are the quickest to copy
AddressReader = Callable[[list[Tensor]], bytes]


class Row(NamedTuple):
    """One parameter."""

    name: str
    group: int
    variant: Variant
    tensors: tuple[Tensor | None, ...]  # by column; the gradient's is always None
    dormant: bool  # has nothing to update, and so is given to no executor

    @property
    def weight(self) -> Tensor:
        weight = self.tensors[WEIGHT]
        assert weight is not None
        return weight


class Inputs:
    """What changes from step to step, in one block that kernels read and a GPU gets in one copy."""

    def __init__(self, rows: int, groups: int, scalars: int) -> None:
        self.block = np.zeros(1 + 2 * rows + groups * scalars, np.int64)
        unscale, addresses, steps, numbers = np.split(self.block, [1, 1 + rows, 1 + 2 * rows])
        self.unscale = unscale.view(np.float64)  # turns the gradients into the true, averaged ones
        self.gradient_addresses = addresses  # 0 where a row has no gradient
        self.steps = steps.view(np.float64)
        self.scalars = numbers.view(np.float64).reshape(groups, scalars)
        self.gradients: Sequence[Tensor | None] = ()
        self.widened = False  # whether half-precision weights have float32 gradients
        self.some_idle = False  # whether some row has an average and no gradient

    def places(self, row: int, group: int) -> tuple[int, int, int]:
        """Where in the block a row's gradient address, step and scalars stand."""
        rows = len(self.steps)
        return 1 + row, 1 + rows + row, 1 + 2 * rows + group * self.scalars.shape[1]

    def gradient_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return working_dtype(weight_dtype) if self.widened else weight_dtype


class Executor(ABC):
    """Runs both passes over those rows of a table that it was given, all on one device."""

    def __init__(self, rows: dict[int, Row], inputs: Inputs) -> None:
        self.rows, self.inputs = rows, inputs
        self.variants: dict[Variant, list[int]] = defaultdict(list)
        for index, row in rows.items():
            self.variants[row.variant].append(index)
        self._programs: dict[tuple[Variant, torch.dtype | None], Program] = {}

    @staticmethod
    def address_reader(count: int) -> AddressReader:
        """A function that packs the addresses of `count` checked tensors as 64-bit integers."""
        pack = struct.Struct(f"{count}q").pack
        return lambda tensors: pack(*map(Tensor.data_ptr, tensors))

    def program(self, variant: Variant, has_gradient: bool) -> Program:
        key = variant, self.inputs.gradient_dtype(variant.dtype) if has_gradient else None
        if key not in self._programs:
            self._programs[key] = variant.program(key[1])
        return self._programs[key]

    def passes(self) -> list[tuple[Variant, bool]]:
        """What pass 2 must run: each variant's update, and maybe its idle rows' averages."""
        idle = [variant for variant in self.variants if variant.averaged and self.inputs.some_idle]
        return [(variant, True) for variant in self.variants] + [(v, False) for v in idle]

    @abstractmethod
    def measure(self) -> tuple[float | Tensor, Statistics]:
        """Pass 1: the norm over these rows, and fresh statistics that are zero in other rows.

        Both are float64. They are tensors where reading them would mean waiting for a device.
        """

    @abstractmethod
    def update(self, norm: float | Tensor) -> None:
        """Pass 2. Does nothing unless `norm`, taken over the whole table, is finite."""

    def addresses(self) -> NDArray[np.int64]:
        """The address of each tensor, by row and column. An absent one has 0."""
        columns = max(len(row.tensors) for row in self.rows.values())
        addresses = np.zeros((len(self.inputs.steps), columns), np.int64)
        addresses[list(self.rows)] = [
            [0 if tensor is None else tensor.data_ptr() for tensor in row.tensors]
            + [0] * (columns - len(row.tensors))
            for row in self.rows.values()
        ]
        return addresses
