"""What a table asks of a back end."""

import struct
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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
Launch = Callable[[], Any]


class Row(NamedTuple):
    """One parameter."""

    name: str
    group: int
    variant: Variant
    tensors: tuple[Tensor | None, ...]  # by column; the gradient's is always None
    dormant: bool  # has nothing to update, and so is given to no executor
    sparse: bool = False  # only the part that its sparse gradient stores is updated
    parameter: Any = None  # for a tensor function: the whole, of which `weight` may be a shard
    own_state: Mapping[str, Tensor] = {}  # what its tensor functions keep

    @property
    def weight(self) -> Tensor:
        weight = self.tensors[WEIGHT]
        assert weight is not None
        return weight


class Inputs:
    """What changes from step to step, in one block that kernels read and a GPU gets in one copy."""

    def __init__(self, rows: int, counters: int, groups: int, scalars: int) -> None:
        self._starts = np.cumsum([2, rows, rows * counters]).tolist()
        self.block = np.zeros(self._starts[-1] + groups * scalars, np.int64)
        head, addresses, counts, numbers = np.split(self.block, self._starts)
        # What turns the gradients into the true, averaged ones, and the largest norm to apply.
        self.unscale, limit = np.split(head.view(np.float64), 2)
        self.limit: Any = limit.data  # which is quicker to read than an array
        self.gradient_addresses = addresses  # 0 where a row has no dense gradient
        self.counters = counts.view(np.float64).reshape(rows, counters)
        self.steps = self.counters[:, 0]
        self.scalars = numbers.view(np.float64).reshape(groups, scalars)
        self.gradients: Sequence[Tensor | None] = ()
        self.sparse_gradients: dict[int, Tensor | None] = {}
        self.widened = False  # whether half-precision weights have float32 gradients
        self.some_idle = False  # whether some row has an average and no dense gradient
        self.uploaded: dict[torch.device, Tensor] = {}  # this step's copies of `block`

    def places(self, row: int, group: int) -> tuple[int, int, int]:
        """Where in the block a row's gradient address, counters and scalars stand."""
        addresses, counters, scalars = self._starts
        widths = self.counters.shape[1], self.scalars.shape[1]
        return addresses + row, counters + row * widths[0], scalars + group * widths[1]

    def leaves(self, row: Any, group: int, norm: float = 0.0) -> dict[str, Any]:
        """What `scalars.evaluate` takes for a row."""
        own = {"counter": self.counters[row], "scalar": self.scalars[group]}
        return own | {"norm": np.float64(norm), "unscale": self.unscale[0]}

    def gradient_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return working_dtype(weight_dtype) if self.widened else weight_dtype


class Executor(ABC):
    """Runs both passes over those rows of a table that it was given, all on one device."""

    is_atomic = False  # whether its launches run no Python, so that Ctrl-C cannot part them

    def __init__(self, rows: dict[int, Row], inputs: Inputs, is_stage: bool = False) -> None:
        """One that `is_stage` runs a stage of a rule with tensor functions, and does no more."""
        self.rows, self.inputs, self._is_stage = rows, inputs, is_stage
        self.variants: dict[Variant, list[int]] = defaultdict(list)
        for index, row in rows.items():
            self.variants[row.variant].append(index)
        self._programs: dict[tuple[Variant, torch.dtype | None], Program] = {}

    @staticmethod
    def address_reader(count: int) -> AddressReader:
        """A function that packs the addresses of `count` checked tensors as 64-bit integers."""
        pack = struct.Struct(f"{count}q").pack
        return lambda tensors: pack(*map(Tensor.data_ptr, tensors))

    @staticmethod
    def snapshot(tensors: Sequence[Tensor]) -> Callable[[], bool]:
        """A function that may vouch that plain tensors are as they are now. Ours never does."""
        return bool

    def program(self, variant: Variant, has_gradient: bool) -> Program:
        key = variant, self.inputs.gradient_dtype(variant.dtype) if has_gradient else None
        if key not in self._programs:
            self._programs[key] = variant.program(key[1])
        return self._programs[key]

    def passes(self) -> list[tuple[Variant, bool]]:
        """What pass 2 must run: each variant's update, and maybe its idle rows' averages."""
        if self._is_stage:
            return [(variant, True) for variant in self.variants]
        whole = [(variant, True) for variant in self.variants if not variant.trace().calls]
        return whole + [(v, False) for v in self.variants if v.averaged and self.inputs.some_idle]

    @abstractmethod
    def measure(self) -> tuple[float | Tensor, Statistics]:
        """Pass 1: the norm over these rows, and fresh statistics that are zero in other rows.

        Both are float64. They are tensors where reading them would mean waiting for a device.
        """

    @abstractmethod
    def launches(self, norm: float | Tensor) -> list[Launch]:
        """Pass 2, to be called in order. Whatever can fail does so here, before anything changes.

        `norm` is the whole table's. If that is still on a device, they do nothing beyond the limit.
        """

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
