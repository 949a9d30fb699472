"""Keeps `opt.state` fit for the kernels: the rule's state, the masters and the average."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.kernels import checks
from gradstep.kernels.element import HALF, TRAINABLE, Rule, Variant, new_like, working_dtype
from gradstep.kernels.executor import Row
from gradstep.kernels.table import Table
from gradstep.optim.hyperparameters import Hyperparameters, Layout
from gradstep.step import players
from gradstep.step.gradients import Gradients
from gradstep.step.identity import same_objects
from gradstep.step.parameters import Parameters, check_dtype
from gradstep.step.strategy import Strategy

Entry = dict[str, Any]
Entries = dict[Tensor, Entry]  # opt.state


def other_masters(own: Entries) -> dict[Tensor, Tensor]:
    """The masters that other live optimizers hold and that still fit their parameters."""
    others = [player._entries for player in players.everyone() if player._entries is not own]
    return {
        parameter: master
        for entries in others
        for parameter, entry in list(entries.items())
        if (master := entry.get("master")) is not None and _fits(master, parameter)
    }


@torch.no_grad()
def share_masters(loaded: Entries, own: Entries) -> None:
    """A loaded master goes into the one that other optimizers hold, so that there stays one."""
    masters = other_masters(own)
    for parameter, entry in loaded.items():
        if "master" in entry and parameter in masters:
            entry["master"] = masters[parameter].copy_(entry["master"])


def _contents(entries: Entries) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, entries.values())))


class State:
    """Builds the table of a step, and builds it anew when anything in it was touched.

    State is created before the kernels run, and so before a step is known to be applied.
    `take_back` leaves no trace of one that was not.
    """

    def __init__(self, rule: Rule, backend: str, replica: Strategy) -> None:
        self._rule, self._backend, self._replica = rule, backend, replica
        self._table: Table | None = None
        self._created: list[tuple[Tensor, str]] = []
        self._counted: Any = None

    def prepare(
        self,
        entries: Entries,
        roster: Parameters,
        reading: Hyperparameters,
        present: list[bool],
        first: bool,
    ) -> Table:
        """A checked table that has state for each parameter with a gradient, `present`.

        `first` says that no update has been applied yet.
        """
        if first and reading.averaged:
            self._restart_averages(entries)
        table = self._table
        if not (
            table is not None
            and roster.parameters is self._parameters
            and (reading is self._reading or self._suits(reading))
            and (present == self._present or self._covers(present))
            and same_objects(_contents(entries), self._contents)
            and (not self._sharded or same_objects(self._local_tensors(), self._locals))
            and (self._wholes is None or self._wholes.holds())
            and table.unchanged()
        ):
            self._table = None
            table = self._table = self._build(entries, roster, reading, present)
        return table

    def feed(
        self, found: Gradients, present: list[bool], reading: Hyperparameters, unscale: float
    ) -> None:
        """Points the table at the gradients, and advances the `step` of each parameter with one."""
        table, tensors = self._table, found.tensors
        assert table is not None
        if self._sharded:
            tensors = list(map(dtensor.local_gradient, tensors, self._parameters))
        table.set_scalars(reading.scalars, unscale)
        table.gradients.fill(tensors, present, found.lent)
        for i, column in self._spreads.items():
            spread = found.spreads and found.spreads[i]
            column.copy_(spread) if isinstance(spread, Tensor) else column.zero_()
        steps, increments = self._counted = table.inputs.steps, self._increments
        np.add(steps, increments, steps)

    def confirm(self) -> None:
        self._created, self._counted = [], None

    def take_back(self, entries: Entries) -> None:
        if self._counted is not None:
            steps, increments = self._counted
            steps -= increments
        for parameter, key in self._created:
            entries.get(parameter, {}).pop(key, None)
            if not entries.get(parameter):
                entries.pop(parameter, None)
            self._table = None
        self.confirm()

    @torch.no_grad()
    def _restart_averages(self, entries: Entries) -> None:
        """An average that was allocated early must still start at the first update's weights."""
        for parameter, entry in entries.items():
            if "average" in entry:
                weight = self._replica.held(parameter, parameter)
                entry["average"] = _precise_copy(weight, entry.get("master"))

    def forget(self) -> None:
        self._table = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds its own table: this one holds addresses."""
        return State, (self._rule, self._backend, self._replica)

    def _suits(self, reading: Hyperparameters) -> bool:
        if (reading.layouts, reading.averaged) != (self._reading.layouts, self._reading.averaged):
            return False
        self._reading: Hyperparameters = reading
        return True

    def _covers(self, present: list[bool]) -> bool:
        self._present, self._increments = present, np.array(present, np.float64)
        return not any(present[i] for i in self._unprepared)

    def _local_tensors(self) -> list[Tensor]:
        return list(map(dtensor.local, self._sharded))

    @torch.inference_mode(False)  # state outlives an evaluation
    @torch.no_grad()
    def _build(
        self, entries: Entries, roster: Parameters, reading: Hyperparameters, present: list[bool]
    ) -> Table:
        parameters, layouts, averaged = roster.parameters, reading.layouts, reading.averaged
        masters = other_masters(entries)
        column_keys = "master", "average", *self._rule.states
        replica, rows, self._unprepared = self._replica, [], []
        self._spreads: dict[int, Tensor] = {}
        for i, (parameter, name, group) in enumerate(
            zip(parameters, roster.names, roster.groups, strict=True)
        ):
            if not present[i] and (is_lazy(parameter) or parameter.layout is not torch.strided):
                parameter = torch.empty(0)  # stands in for one that has no memory to walk
            if checks.lost_storage(dtensor.local(parameter)) or parameter.is_meta:
                raise RuntimeError(f"{name} has no storage: it was freed, or is a meta tensor")
            has_memory, layout = parameter is parameters[i], layouts[group]
            weight = replica.held(parameter, parameter) if has_memory else parameter
            keys = list(self._keys(parameter, layout, averaged))
            entry = entries.get(parameter, {})
            if entry:
                _conform(entry, column_keys, weight, name, masters.get(parameter))
            has_average = averaged and (parameter.requires_grad or "average" in entry)
            if present[i] or has_average:
                check_dtype(parameter, name)
                # Without a gradient, only the average and its source are needed.
                for key in keys if present[i] else {"master", "average"}.intersection(keys):
                    if entry.get(key) is None:
                        entry[key] = _create(key, weight, layout, masters.get(parameter))
                        entries[parameter] = entry
                        self._created.append((parameter, key))
            prepared = parameter.dtype in TRAINABLE and all(entry.get(k) is not None for k in keys)
            prepared = prepared and has_memory
            if not prepared:
                self._unprepared.append(i)
            if replica.sharded and not weight.numel():  # another rank's, so spare its checks
                keys, prepared, has_average = [], False, False
            columns = [
                dtensor.local(entry.get(key)) if key in keys else None for key in column_keys
            ]
            if self._rule.reads_spread:
                if replica.count > 1 and prepared:
                    self._spreads[i] = new_like(weight)
                columns.append(self._spreads.get(i))
            variant = Variant(self._rule, layout.flags, parameter.dtype, has_average)
            tensors = (None, dtensor.local(weight), *columns)
            rows.append(Row(name, group, variant, tensors, not (prepared or has_average)))
        join = replica.join_statistics or dtensor.reducer(parameters)
        table = Table(rows, len(layouts), self._backend, join)

        _share_steps(table, [entries.get(parameter, {}) for parameter in parameters])

        self._parameters, self._reading, self._contents = parameters, reading, _contents(entries)
        self.sizes = [0 if is_lazy(p) else p.numel() for p in parameters]  # whole, not of shards
        self._sharded = list(filter(dtensor.is_sharded, parameters + self._contents))
        self._locals = self._local_tensors()
        # A part is a view, which would stay behind if its parameter moved.
        self._wholes = checks.TensorGuard(parameters) if replica.sharded else None
        self._covers(present)
        return table

    def _keys(self, parameter: Tensor, layout: Layout, averaged: bool) -> Iterator[str]:
        """What the parameter needs for an update."""
        # Plain SGD keeps nothing, so the step at which it gains momentum counts as its first.
        if layout.state or not self._rule.states:
            yield "step"
        yield from layout.state
        if parameter.dtype in HALF:
            yield "master"
        if averaged:
            yield "average"


def _create(key: str, weight: Tensor, layout: Layout, master: Tensor | None) -> Tensor | int:
    """`master` is another optimizer's, if one has it."""
    if key == "step":
        return 0
    if key == "master" and master is not None:
        return master
    if key in ("master", "average"):
        return _precise_copy(weight, master)
    return new_like(weight).fill_(layout.state[key])


def _precise_copy(weight: Tensor, master: Tensor | None) -> Tensor:
    """As in the kernels, a master counts where it still rounds to its weight."""
    copy = new_like(weight).copy_(weight)
    if master is not None and _fits(master, weight):
        copy.copy_(torch.where(master.to(weight.dtype) == weight, master, copy))
    return copy


def _share_steps(table: Table, entries: list[Entry]) -> None:
    """Each "step" becomes a view of the table's counts, so that one addition advances all."""
    steps = table.inputs.steps
    for i, (entry, view) in enumerate(zip(entries, torch.from_numpy(steps).unbind(), strict=True)):
        if "step" in entry:
            steps[i], entry["step"] = float(entry["step"]), view
    table.watch([entry["step"] for entry in entries if "step" in entry])


def _conform(
    entry: Entry, keys: Sequence[str], parameter: Tensor, name: str, master: Tensor | None
) -> None:
    """State follows a parameter that moved to another device, dtype or memory format."""
    if parameter.dtype not in HALF:
        entry.pop("master", None)
    for key in keys:
        tensor = entry.get(key)
        if tensor is None or _fits(tensor, parameter):
            continue
        if not isinstance(tensor, Tensor) or checks.lost_storage(dtensor.local(tensor)):
            raise RuntimeError(f"the {key} of {name} is no longer a tensor with storage")
        if tensor.shape != parameter.shape:
            raise RuntimeError(
                f"{name} has shape {tuple(parameter.shape)}, but its {key} has shape "
                f"{tuple(tensor.shape)}. After a change of shape, build a new optimizer or "
                "delete the parameter's entry in opt.state."
            )
        shared = master if key == "master" else None
        entry[key] = new_like(parameter).copy_(tensor) if shared is None else shared


def _fits(tensor: Any, parameter: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or tensor.shape != parameter.shape:
        return False
    tensor, weight = dtensor.local(tensor), dtensor.local(parameter)
    dtype = working_dtype(weight.dtype)
    if checks.is_addressable(weight):
        return checks.lines_up(tensor, weight, dtype)
    return (tensor.dtype, tensor.device) == (dtype, weight.device) and not checks.lost_storage(
        tensor
    )
