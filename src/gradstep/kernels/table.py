"""The table of tensors that both passes walk: a row for each parameter.

This is the only door to the raw-pointer kernels. At every step, `unchanged` vouches for the
weights and the state, and `bind` for the gradients.
"""

import operator
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradstep.kernels import backends, checks, interrupts
from gradstep.kernels.batches import Batches, Team
from gradstep.kernels.eager import EagerExecutor
from gradstep.kernels.element import DECAY
from gradstep.kernels.executor import Executor, Inputs, Launch, Row
from gradstep.kernels.gradient_column import GradientColumn, check_gradient
from gradstep.kernels.measurement import Measurement, Part, merge
from gradstep.kernels.trace import BLOCK


class Table:
    def __init__(
        self,
        rows: Sequence[Row],
        scalars: tuple[int, int],
        backend: str,
        reduce: Callable[[Tensor], Tensor] | None = None,
        team: Team | None = None,
    ) -> None:
        """`scalars` gives the number of groups, and of scalars for each.

        `reduce` joins the statistics of ranks that each hold a shard of the same rows.
        """
        self._reduce = reduce
        counters = max((len(row.variant.rule.counters) for row in rows), default=1)
        self.inputs = Inputs(len(rows), counters, *scalars)
        self._scalar_format = struct.Struct(f"{self.inputs.scalars.size}d")
        self._scalars: list[float] = []
        self._shared = 0.0, 0.0, 0.0

        self._tensors = [t for row in rows for t in row.tensors if t is not None]
        self._guard = checks.guard(self._tensors)
        self._addressable = list(filter(checks.is_addressable, self._tensors))
        walkable = set(map(id, self._addressable)) - checks.sharing_memory(self._addressable)
        shares: dict[tuple[type[Executor], torch.device], dict[int, Row]] = defaultdict(dict)
        staged, sparse = {}, []
        for i, row in enumerate(rows):
            if row.dormant:
                continue
            device = row.weight.device
            kind = backends.executor_class(backends.resolve(backend, device), row.variant.dtype)
            flat = kind is not EagerExecutor and _is_flat(row, walkable)
            kind = kind if flat else EagerExecutor
            if row.sparse and row.weight.numel():
                alone = {i: row._replace(variant=row.variant._replace(averaged=False))}
                sparse.append(backends.sparse_executor_class(kind, row.weight)(alone, self.inputs))
            if not row.sparse or row.variant.averaged:  # the average moves in every element
                shares[kind, device][i] = row
            if row.parameter is not None:
                staged[i] = row, kind
        # Those that only queue work come first, so that a GPU is busy while the others run.
        order = sorted(shares, key=lambda key: key[0] is EagerExecutor or key[1].type == "cpu")
        self._executors = [kind(shares[kind, device], self.inputs) for kind, device in order]
        self._executors += sparse
        self._batches = Batches(staged, self.inputs, team) if staged else None
        self._is_atomic = not staged and all(executor.is_atomic for executor in self._executors)
        self._sparse = {i: row for i, row in enumerate(rows) if row.sparse}
        first = self._executors[0] if self._executors else Executor
        self._reader = first.address_reader
        is_plain = len(self._addressable) == len(self._tensors)
        self._snapshot = first.snapshot if is_plain else Executor.snapshot
        self._gradients = GradientColumn(rows, self.inputs, self._reader)
        self.watch([])

    def watch(self, tensors: list[Tensor]) -> None:
        """Lets `unchanged` see it if one of these plain tensors moves, too."""
        self._addressable += tensors
        self._read_addresses = self._reader(len(self._addressable))
        self._addresses = self._read_addresses(self._addressable)
        self._is_untouched: Callable[[], bool] = bool

    def unchanged(self) -> bool:
        """Whether every tensor still has the dtype, device, size, strides and address it had."""
        if self._is_untouched():
            return True
        if not self._guard.check(*self._tensors):
            return False
        if self._read_addresses(self._addressable) != self._addresses:
            return False
        self._is_untouched = self._snapshot(self._addressable)
        return True

    def set_scalars(
        self, scalars: list[float], decay: float, unscale: float, limit: float = sys.float_info.max
    ) -> None:
        """Takes the scalars of all groups, one group after the other, and what they share."""
        inputs, shared = self.inputs, (decay, unscale, limit)
        if scalars is not self._scalars or shared != self._shared:
            self._scalar_format.pack_into(inputs.scalars.data, 0, *scalars)
            inputs.scalars[:, DECAY], inputs.unscale[0], inputs.limit[0] = shared
            self._scalars, self._shared = scalars, shared

    def bind(self, gradients: list[Any], present: list[bool], borrowed: bool) -> None:
        if self._sparse:
            gradients, present = list(gradients), list(present)
            for i, row in self._sparse.items():
                if present[i]:
                    check_gradient(gradients[i], row.weight, row.name)
                self.inputs.sparse_gradients[i], gradients[i], present[i] = (
                    gradients[i],
                    None,
                    False,
                )
        self._gradients.fill(gradients, present, borrowed)

    def measure(self) -> Measurement:
        """Pass 1."""
        if len(self._executors) == 1 and self._reduce is None:
            return Measurement(*self._executors[0].measure(), self._shared[2])
        parts: list[Part] = [executor.measure() for executor in self._executors]
        if not parts:  # every gradient is another process's
            shape = len(self.inputs.steps), 3
            parts = [(0.0, self._tensors[0].new_zeros(shape, dtype=torch.float64))]
        return Measurement(*merge(parts, self._reduce), self._shared[2])

    def update(self, norm: float | Tensor, begin: Launch) -> None:
        """Pass 2, which leaves everything as it is if `norm` is beyond the limit.

        Ctrl-C takes effect before `begin` is called, which must run no Python, or after the pass.
        """
        launches = [begin]
        for executor in self._executors:
            launches += executor.launches(norm)
        try:
            if self._is_atomic:
                list(map(operator.call, launches))  # no bytecode runs in between
                return
            if self._batches:  # first, since a user's function may raise
                launches.insert(0, partial(self._batches.update, norm, begin))
            with interrupts.deferred():
                list(map(operator.call, launches))
        except Exception as error:
            error.add_note("The step may have been applied in part. Go on from a checkpoint.")
            raise
        finally:
            self.inputs.gradients = ()
            self.inputs.sparse_gradients.clear()


def _is_flat(row: Row, walkable: set[int]) -> bool:
    """Whether a kernel may walk the row's tensors by one offset, with several threads."""
    weight, (dtypes, scales) = row.weight, row.variant.storage()

    def fits(column: int, t: Tensor) -> bool:
        if column not in scales:
            return checks.is_shaped_like(t, weight, dtypes[column])
        wanted = dtypes[column], weight.device, -(-weight.numel() // BLOCK)
        return t.is_contiguous() and (t.dtype, t.device, t.numel()) == wanted

    held = ((column, t) for column, t in enumerate(row.tensors) if t is not None)
    return all(id(t) in walkable and (t is weight or fits(column, t)) for column, t in held)
