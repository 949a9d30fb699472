"""`opt.state`, and the table of its tensors that the kernels walk."""

from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.kernels import checks
from gradstep.kernels.element import TRAINABLE, Variant, new_like
from gradstep.kernels.executor import Row
from gradstep.kernels.table import Table
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import GroupSpec, Hyperparameters
from gradstep.step.identity import same_objects
from gradstep.step.parameters import Parameters, check_trainable
from gradstep.step.players import Registry
from gradstep.step.sharding import Sharding
from gradstep.step.specs import AVERAGE, MASTER, specs_by_name

Entry = dict[str, Any]
Entries = dict[Any, Entry]  # by parameter, apart from what users put there themselves


class State:
    """Builds the table of a step, and builds it anew when anything in it was touched.

    State is created, and steps are counted, before a step is known to be applied. `roll_back`
    leaves no trace of one that was not.
    """

    def __init__(self, parameters: Parameters, backend: str, sharding: Sharding) -> None:
        self.parameters, self.backend, self.sharding = parameters, backend, sharding
        self.entries: Entries = defaultdict(dict)
        self._table: Table | None = None
        self._created: list[tuple[Tensor, str]] = []
        self._counted: Any = None
        _every_state.add(self)

    def prepare(self, hyper: Hyperparameters, present: list[bool], first: bool) -> Table:
        """A checked table that has state for each parameter with a gradient, `present`.

        `first` says that no update has been applied yet.
        """
        if first and hyper.averaged:
            self._restart_averages()
        table = self._table
        if not (
            table is not None
            and self.parameters.version == self._version
            and (hyper.groups is self._groups or hyper.groups == self._groups)
            and hyper.averaged == self._averaged
            and (present == self._present or self._covers(present))
            and same_objects(self._read_contents(), self._contents)
            and (not self._dtensors or same_objects(self._local_tensors(), self._locals))
            and (self._wholes is None or self._wholes.holds())
            and table.unchanged()
        ):
            self._table = None
            table = self._table = self._build(hyper, present)
        return table

    def bind(self, table: Table, gradients: Gradients, present: list[bool]) -> None:
        """Points the table at the gradients, and advances the `step` of each parameter with one."""
        tensors, steps = gradients.tensors, table.inputs.steps
        if self._dtensors:
            tensors = list(map(dtensor.local_gradient, tensors, self.parameters.tensors))
        table.gradients.fill(tensors, present, gradients.borrowed)
        for i, column in self._spreads.items():
            spread = gradients.spreads and gradients.spreads[i]
            column.copy_(spread) if isinstance(spread, Tensor) else column.zero_()
        self._counted = steps, self._increments, self._shared_steps
        steps += self._increments
        if self._shared_steps:
            self._count_shared(1)

    def commit(self) -> None:
        self._created, self._counted = [], None

    def roll_back(self) -> None:
        if self._counted is not None:
            steps, increments, _ = self._counted
            steps -= increments
            self._count_shared(-1)
        for parameter, key in self._created:
            self.entries.get(parameter, {}).pop(key, None)
            if not self.entries.get(parameter):
                self.entries.pop(parameter, None)
            self._table = None
        self.commit()

    @torch.no_grad()
    def load(self, entries: Entries) -> None:
        """A loaded master goes into the one that other optimizers hold, so that there stays one."""
        for parameter, master in self._other_masters().items():
            if "master" in entries.get(parameter, ()):
                entries[parameter]["master"] = master.copy_(entries[parameter]["master"])
        self.entries, self._table = defaultdict(dict, entries), None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds its own table: this one holds addresses."""
        return State, (self.parameters, self.backend, self.sharding), {"entries": self.entries}

    def _count_shared(self, sign: int) -> None:
        steps, increments, shared = self._counted
        for i, step in shared.items():
            steps[i] = float(step.add_(sign * increments[i]))

    def _read_contents(self) -> list[Any]:
        try:
            return list(chain.from_iterable(map(dict.values, self.entries.values())))
        except TypeError:  # the user keeps something else in the state
            entries = (entry for entry in self.entries.values() if isinstance(entry, dict))
            return list(chain.from_iterable(map(dict.values, entries)))

    def _other_masters(self) -> dict[Tensor, Tensor]:
        """Those that other live optimizers hold, and that still fit their parameters."""
        return {
            parameter: master
            for other in _every_state.others(self)
            for parameter in other.parameters.tensors
            if id(parameter) in self.parameters.ids
            and MASTER.fits(master := other.entries.get(parameter, {}).get("master"), parameter)
            and master is not None
        }

    @torch.no_grad()
    def _restart_averages(self) -> None:
        """An average that was allocated early must still start at the first update's weights."""
        for parameter in self.parameters.tensors:
            if "average" in (entry := self.entries.get(parameter, {})):
                weight = self.sharding.local(parameter, parameter)
                entry["average"] = AVERAGE.allocate(weight, entry.get("master"))

    def _covers(self, present: list[bool]) -> bool:
        self._present, self._increments = present, np.array(present, np.float64)
        return not any(present[i] for i in self._unprepared)

    def _local_tensors(self) -> list[Tensor]:
        return list(map(dtensor.local, self._dtensors))

    @torch.inference_mode(False)  # state outlives an evaluation
    @torch.no_grad()
    def _build(self, hyper: Hyperparameters, present: list[bool]) -> Table:
        tensors, masters = self.parameters.tensors, self._other_masters()
        self._unprepared: list[int] = []
        self._spreads: dict[int, Tensor] = {}
        rows = [
            self._row(i, hyper.groups[group], hyper.averaged, present[i], masters.get(tensors[i]))
            for i, group in enumerate(self.parameters.groups)
        ]
        join = self.sharding.statistics_joiner(tensors)
        table = Table(rows, (len(hyper.groups), hyper.width), self.backend, join)
        self._share_steps(table, [self.entries.get(parameter, {}) for parameter in tensors])

        self._version, self._contents = self.parameters.version, self._read_contents()
        self._groups, self._averaged = hyper.groups, hyper.averaged
        self.sizes = [0 if is_lazy(p) else p.numel() for p in tensors]  # whole, not of shards
        self._dtensors = list(filter(dtensor.is_sharded, tensors + self._contents))
        self._locals = self._local_tensors()
        # A shard is a view, which would stay behind if its parameter moved.
        self._wholes = checks.TensorGuard(tensors) if self.sharding.is_sharded else None
        self._covers(present)
        return table

    def _row(
        self, i: int, group: GroupSpec, averaged: bool, has_gradient: bool, master: Tensor | None
    ) -> Row:
        """Also creates what the parameter lacks. `master` is another optimizer's."""
        parameter, name = self.parameters.tensors[i], self.parameters.names[i]
        has_memory = has_gradient or not (is_lazy(parameter) or parameter.layout != torch.strided)
        if has_memory and (checks.lost_storage(dtensor.local(parameter)) or parameter.is_meta):
            raise RuntimeError(f"{name} has no storage: it was freed, or is a meta tensor")
        weight = self.sharding.local(parameter, parameter) if has_memory else torch.empty(0)
        columns = specs_by_name(group.rule.states)
        entry = self.entries.get(parameter, {}) if has_memory else {}
        for key, spec in columns.items():
            if not spec.applies_to(weight):
                entry.pop(key, None)
            elif entry.get(key) is not None and not spec.fits(entry[key], weight):
                copy = spec.conform(entry[key], weight, name)
                entry[key] = master if spec is MASTER and master is not None else copy

        has_average = averaged and has_memory and (parameter.requires_grad or "average" in entry)
        own = [*[MASTER] * MASTER.applies_to(weight), *[AVERAGE] * averaged]
        needed = {spec.name: spec for spec in (*group.state, *own)}
        # Plain SGD keeps nothing, so the step at which it gains momentum counts as its first.
        keys = [*["step"] * bool(group.state or not group.rule.states), *needed]
        if has_gradient or has_average:
            check_trainable(parameter, name)
            # Without a gradient, only the average and its source are needed.
            for key in keys if has_gradient else [spec.name for spec in own]:
                if entry.get(key) is None:
                    entry[key] = needed[key].allocate(weight, master) if key in needed else 0
                    self.entries[parameter] = entry
                    self._created.append((parameter, key))

        is_ready = has_memory and weight.dtype in TRAINABLE
        if not (is_ready := is_ready and all(entry.get(key) is not None for key in keys)):
            self._unprepared.append(i)
        if self.sharding.is_sharded and not weight.numel():  # another rank's, so spare its checks
            needed, is_ready, has_average = {}, False, False
        state = [dtensor.local(entry.get(key)) if key in needed else None for key in columns]
        if group.rule.reads_spread:
            if self.sharding.replicas > 1 and is_ready:
                self._spreads[i] = new_like(weight)
            state.append(self._spreads.get(i))
        variant = Variant(group.rule, group.flags, weight.dtype, has_average)
        tensors, is_dormant = (None, dtensor.local(weight), *state), not (is_ready or has_average)
        return Row(name, self.parameters.groups[i], variant, tensors, is_dormant)

    def _share_steps(self, table: Table, entries: list[Entry]) -> None:
        """Each "step" becomes a view of the table's counts, so that one addition advances all.

        One in shared memory stays there, for other processes to count in too.
        """
        steps, self._shared_steps = table.inputs.steps, dict[int, Tensor]()
        for i, view in enumerate(torch.from_numpy(steps).unbind()):
            if (step := entries[i].get("step")) is not None:
                steps[i] = float(step)
                if isinstance(step, Tensor) and step.is_cpu and step.is_shared():
                    self._shared_steps[i] = step
                else:
                    entries[i]["step"] = view
        table.watch([entry["step"] for entry in entries if entry.get("step") is not None])


_every_state = Registry[State]()
