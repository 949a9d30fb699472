"""The table of an optimizer's tensors that the kernels walk, and whether it still holds."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.kernels import checks
from gradstep.kernels.element import TRAINABLE, Variant, new_like
from gradstep.kernels.executor import Row
from gradstep.kernels.table import Table
from gradstep.step.counters import Counters
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import GroupSpec, Hyperparameters
from gradstep.step.identity import same_objects
from gradstep.step.parameters import Parameters, check_trainable
from gradstep.step.sharding import Sharding
from gradstep.step.specs import AVERAGE, MASTER, StateSpec

Entry = dict[str, Any]
Entries = dict[Any, Entry]  # by parameter, apart from what users put there themselves


class Stock(NamedTuple):
    """What a layout is built from."""

    parameters: Parameters
    entries: Entries
    masters: dict[Tensor, Tensor]  # those that other optimizers hold
    sharding: Sharding
    backend: str
    note: Callable[[tuple[Tensor, str]], None]  # is told of each tensor that is created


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
        self._unprepared: list[int] = []
        self._spreads: dict[int, Tensor] = {}
        groups = [hyper.groups[group] for group in stock.parameters.groups]
        rows = [self._row(stock, i, group, gradients[i]) for i, group in enumerate(groups)]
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
        self._sparse = [i for i, row in enumerate(rows) if row.sparse]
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
        return not self._sparse or all(gradients[i].is_sparse for i in self._sparse if present[i])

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

    def _row(self, stock: Stock, i: int, group: GroupSpec, gradient: Any) -> Row:
        parameter, name = stock.parameters.tensors[i], stock.parameters.names[i]
        has_gradient, sharding, rule = gradient is not None, stock.sharding, group.rule
        has_memory = has_gradient or not (is_lazy(parameter) or parameter.layout != torch.strided)
        if has_memory and (checks.lost_storage(dtensor.local(parameter)) or parameter.is_meta):
            raise RuntimeError(f"{name} has no storage: it was freed, or is a meta tensor")
        weight = sharding.local(parameter, parameter) if has_memory else torch.empty(0)
        entry = stock.entries.get(parameter, {}) if has_memory else {}
        has_average = self._averaged and has_memory
        has_average = has_average and (parameter.requires_grad or "average" in entry)
        if has_gradient or has_average:
            check_trainable(parameter, name)
        if has_gradient:
            group.check_shape(parameter, name)

        columns = group.columns()
        shaped = group.shaped(parameter) if has_gradient or "step" in entry else {}
        own = [*[MASTER] * MASTER.applies_to(weight), *[AVERAGE] * self._averaged]
        # Plain SGD keeps nothing, so the step at which it gains momentum counts as its first.
        counts = [StateSpec("step")] * bool(group.state or not rule.states)
        needed = {spec.name: spec for spec in (*counts, *group.state, *shaped.values(), *own)}
        master = stock.masters.get(parameter)
        _conform(entry, columns | shaped, weight, name, master)
        # Without a gradient, only the average and its source are needed.
        for spec in needed.values() if has_gradient else own * has_average:
            if entry.get(spec.name) is None:
                stock.note((parameter, spec.name))
                is_counter = spec.name in rule.counters
                entry[spec.name] = spec.start if is_counter else spec.allocate(weight, master)
                stock.entries[parameter] = entry

        is_ready = has_memory and weight.dtype in TRAINABLE
        if not (is_ready := is_ready and all(entry.get(key) is not None for key in needed)):
            self._unprepared.append(i)
        is_sparse = group.is_sparse and has_gradient and gradient.is_sparse
        if sharding.is_sharded and not weight.numel():  # another rank's, so spare its checks
            needed, is_ready, has_average = {}, False, False
        state = [dtensor.local(entry.get(key)) if key in needed else None for key in columns]
        if rule.reads_spread:
            if sharding.replicas > 1 and is_ready:
                self._spreads[i] = new_like(weight)
            state.append(self._spreads.get(i))
        is_staged = is_ready and group.trace().calls and parameter.numel()
        return Row(
            name,
            stock.parameters.groups[i],
            Variant(rule, group.flags, weight.dtype, has_average),
            (None, dtensor.local(weight), *state),
            dormant=not (is_ready or has_average),
            sparse=is_sparse,
            parameter=parameter if is_staged else None,
            own_state={key: entry[key] for key in shaped} if is_staged else {},
        )


_is_sparse = attrgetter("is_sparse")


def _conform(
    entry: Entry, specs: Mapping[str, StateSpec], weight: Tensor, name: str, master: Tensor | None
) -> None:
    """Follows a weight that has been moved or cast. `master` is another optimizer's."""
    for key, spec in specs.items():
        if not spec.applies_to(weight):
            entry.pop(key, None)
        elif entry.get(key) is not None and not spec.fits(entry[key], weight):
            copy = spec.conform(entry[key], weight, name)
            entry[key] = master if spec is MASTER and master is not None else copy
