"""The table of tensors that both passes walk: a row for each parameter.

This is the only door to the raw-pointer kernels. At every step, `unchanged` vouches for the
weights and the state, and `gradients.fill` for the gradients.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradstep.kernels import backends, checks
from gradstep.kernels.eager import EagerExecutor
from gradstep.kernels.element import MASTER, working_dtype
from gradstep.kernels.executor import Executor, Inputs, Row
from gradstep.kernels.gradient_column import GradientColumn
from gradstep.kernels.measurement import Measurement, Part, merge


class Table:
    def __init__(
        self,
        rows: Sequence[Row],
        scalars: tuple[int, int],
        backend: str,
        reduce: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`scalars` gives the number of groups, and of scalars for each.

        `reduce` joins the statistics of ranks that each hold a shard of the same rows.
        """
        self._reduce = reduce
        self.inputs = Inputs(len(rows), *scalars)
        self._scalar_format = struct.Struct(f"{self.inputs.scalars.size}d")
        self._scalars: list[float] = []
        self._unscale = 0.0

        self._tensors = [t for row in rows for t in row.tensors if t is not None]
        self._guard = checks.guard(self._tensors)
        self._addressable = list(filter(checks.is_addressable, self._tensors))
        walkable = set(map(id, self._addressable)) - checks.sharing_memory(self._addressable)
        shares: dict[tuple[type[Executor], torch.device], dict[int, Row]] = defaultdict(dict)
        for i, row in enumerate(rows):
            if row.dormant:
                continue
            device = row.weight.device
            kind = backends.executor_class(backends.resolve(backend, device), row.weight.dtype)
            flat = kind is not EagerExecutor and _is_flat(row, walkable)
            shares[kind if flat else EagerExecutor, device][i] = row
        # Those that only queue work come first, so that a GPU is busy while the others run.
        order = sorted(shares, key=lambda key: key[0] is EagerExecutor or key[1].type == "cpu")
        self._executors = [kind(shares[kind, device], self.inputs) for kind, device in order]
        self._reader = (self._executors[0] if self._executors else Executor).address_reader
        self.gradients = GradientColumn(rows, self.inputs, self._reader)
        self.watch([])

    def watch(self, tensors: list[Tensor]) -> None:
        """Lets `unchanged` see it if one of these plain tensors moves, too."""
        self._addressable += tensors
        self._read_addresses = self._reader(len(self._addressable))
        self._addresses = self._read_addresses(self._addressable)

    def unchanged(self) -> bool:
        """Whether every tensor still has the dtype, device, size, strides and address it had."""
        return (
            self._guard.check(*self._tensors)
            and self._read_addresses(self._addressable) == self._addresses
        )

    def set_scalars(self, scalars: list[float], unscale: float) -> None:
        """Takes the scalars of all groups, one group after the other."""
        if unscale != self._unscale:
            self.inputs.unscale[0] = self._unscale = unscale
        if scalars is not self._scalars:
            self._scalar_format.pack_into(self.inputs.scalars.data, 0, *scalars)
            self._scalars = scalars

    def measure(self) -> Measurement:
        """Pass 1."""
        if len(self._executors) == 1 and self._reduce is None:
            return Measurement(*self._executors[0].measure())
        parts: list[Part] = [executor.measure() for executor in self._executors]
        if not parts:  # every gradient is another process's
            shape = len(self.inputs.steps), 3
            parts = [(0.0, self._tensors[0].new_zeros(shape, dtype=torch.float64))]
        return merge(parts, self._reduce)

    def update(self, measurement: Measurement) -> None:
        """Pass 2, which leaves everything as it is if a gradient was not finite."""
        try:
            for executor in self._executors:
                executor.update(measurement.norm)
        except Exception as error:
            error.add_note("The step may have been applied in part. Go on from a checkpoint.")
            raise
        finally:
            self.inputs.gradients = ()


def _is_flat(row: Row, walkable: set[int]) -> bool:
    """Whether a kernel may walk the row's tensors by one offset, with several threads."""
    weight = row.weight
    work = working_dtype(weight.dtype)
    return id(weight) in walkable and all(
        t is None or (id(t) in walkable and checks.is_shaped_like(t, weight, work))
        for t in row.tensors[MASTER:]
    )
