"""The table of an optimizer's tensors that the kernels walk, and whether it still holds."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.kernels import checks
from gradstep.kernels.table import Table
from gradstep.step.counters import Counters
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.identity import same_objects
from gradstep.step.slot import Entries, Slot, Stock


class Layout:
    @torch.inference_mode(False)  # state outlives an evaluation
    @torch.no_grad()
    def __init__(
        self, stock: Stock, hyper: Hyperparameters, gradients: Sequence[Any], steps: bool = True
    ) -> None:
        """Creates what the parameters with a gradient lack. Unless it `steps`, it only averages."""
        self._parameters, self._entries = stock.parameters, stock.entries
        tensors, sharding = stock.parameters.tensors, stock.sharding
        self._groups, self._averaged = hyper.groups, hyper.averaged
        groups = [hyper.groups[group] for group in stock.parameters.groups]
        slots = [
            Slot(stock, i, group, hyper.averaged, gradients[i]) for i, group in enumerate(groups)
        ]
        rows = [slot.row() for slot in slots]
        self._unprepared = [i for i, slot in enumerate(slots) if not slot.is_ready]
        self._spreads = {i: slot.spread for i, slot in enumerate(slots) if slot.spread is not None}
        join = sharding.statistics_joiner(tensors) if steps else None
        self.table = Table(
            rows, (len(hyper.groups), hyper.width), stock.backend, join, sharding.team
        )
        entries = [stock.entries.get(parameter, {}) if steps else {} for parameter in tensors]
        self.counters = Counters(self.table, rows, entries)

        self._version, self._contents = stock.parameters.version, self._read_contents()
        self.sizes = [0 if is_lazy(p) else p.numel() for p in tensors]  # whole, not of shards
        self._dtensors = list(filter(dtensor.is_sharded, tensors + self._contents))
        self._locals = self._local_tensors()
        # A shard is a view, which would stay behind if its parameter moved.
        self._wholes = checks.TensorGuard(tensors) if sharding.is_sharded else None
        self._dense = [i for i, row in enumerate(rows) if groups[i].is_sparse and not row.sparse]
        self.sparse = [i for i, row in enumerate(rows) if row.sparse]
        self._present: list[bool] | None = None

    def holds(self, entries: Entries, hyper: Hyperparameters) -> bool:
        """Whether nothing that it was built from has been touched."""
        return (
            self._parameters.version == self._version
            and entries is self._entries
            and (hyper.groups is self._groups or hyper.groups == self._groups)
            and hyper.averaged == self._averaged
            and same_objects(self._read_contents(), self._contents)
            and (not self._dtensors or same_objects(self._local_tensors(), self._locals))
            and (self._wholes is None or self._wholes.holds())
            and self.table.unchanged()
        )

    def serves(self, gradients: Sequence[Any], present: list[bool]) -> bool:
        """Whether it has state for each gradient, and expects the sparse ones."""
        if present != self._present:
            if any(present[i] for i in self._unprepared):
                return False
            self._present = present
            self._dense_present = [i for i in self._dense if present[i]]
            self.counters.expect(present)
        if self._dense_present and any(
            map(_is_sparse, map(gradients.__getitem__, self._dense_present))
        ):
            return False
        return not self.sparse or all(gradients[i].is_sparse for i in self.sparse if present[i])

    def bind(self, gradients: Gradients, present: list[bool]) -> None:
        tensors = gradients.tensors
        if self._dtensors:
            tensors = list(map(dtensor.local_gradient, tensors, self._parameters.tensors))
        self.table.bind(tensors, present, gradients.borrowed)
        for i, column in self._spreads.items():
            spread = gradients.spreads and gradients.spreads[i]
            column.copy_(spread) if isinstance(spread, Tensor) else column.zero_()

    def _read_contents(self) -> list[Any]:
        try:
            return list(chain.from_iterable(map(dict.values, self._entries.values())))
        except TypeError:  # the user keeps something else in the state
            entries = (entry for entry in self._entries.values() if isinstance(entry, dict))
            return list(chain.from_iterable(map(dict.values, entries)))

    def _local_tensors(self) -> list[Tensor]:
        return list(map(dtensor.local, self._dtensors))


_is_sparse = attrgetter("is_sparse")
