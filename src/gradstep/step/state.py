"""`opt.state`: what is created for a step, and kept only if that step is applied."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

from gradstep.kernels.rule import Rule
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import GroupSpec, Hyperparameters
from gradstep.step.layout import Layout
from gradstep.step.parameters import Parameters
from gradstep.step.players import Registry
from gradstep.step.sharding import Sharding
from gradstep.step.slot import Entries, Entry, Stock
from gradstep.step.specs import AVERAGE

__all__ = ["Entries", "Entry", "State", "is_given"]

_GIVEN = "average_is_given"  # in an entry, until the first update

_AT_REST = GroupSpec(Rule.read(lambda w, g, *, lr: w, {}), (), ())


class State:
    """State is created, and steps are counted, before a step is known to be applied. `roll_back`
    leaves no trace of one that was not.

    The averages lack their last term until the next update, or until `settle_average`. So that
    term is of the weights as the user left them, after a mask or a clamp.
    """

    def __init__(self, parameters: Parameters, backend: str, sharding: Sharding) -> None:
        self.parameters, self.backend, self.sharding = parameters, backend, sharding
        self.entries: Entries = defaultdict(dict)
        self.owed_decay = 1.0  # of the averages' last term; 1 if they lack none
        # The engine's, while that decay depends on a step whose outcome the host has yet to learn.
        self.synchronize: WeakMethod[Callable[[], None]] | None = None
        self._layout: Layout | None = None
        self._resting: Layout | None = None  # for settling the averages
        self._created: list[tuple[Tensor, str]] = []
        self._given: list[Entry] = []
        _every_state.add(self)

    def prepare(
        self, hyper: Hyperparameters, gradients: Sequence[Any], present: list[bool], first: bool
    ) -> Layout:
        """A checked table that has state for each parameter with a gradient, `present`.

        `first` says that no update has been applied yet.
        """
        if first and hyper.averaged:
            self._restart_averages()
        if len(_every_state.members) > 1:
            self.settle_others()
        layout = self._layout
        if not (layout and layout.holds(self.entries, hyper) and layout.serves(gradients, present)):
            stock = self._stock(self._created.append)._replace(
                sparse=layout.sparse if layout else ()
            )
            self._layout = self._resting = None
            layout = self._layout = Layout(stock, hyper, gradients)
            layout.serves(gradients, present)
        return layout

    def commit(self) -> None:
        if self._layout is not None:
            self._layout.counters.commit()
        while self._given:
            self._given.pop().pop(_GIVEN, None)
        self._created = []

    def roll_back(self) -> None:
        if self._layout is not None:
            self._layout.counters.roll_back()
        for parameter, key in self._created:
            self.entries.get(parameter, {}).pop(key, None)
            if not self.entries.get(parameter):
                self.entries.pop(parameter, None)
            self._layout = None
        self._created = []

    def give_average(self, parameter: Tensor, value: Tensor, is_first: bool) -> None:
        """`is_first` says that no update has been applied yet."""
        weight, entry = self.sharding.local(parameter, parameter), self.entries[parameter]
        entry["average"] = AVERAGE.empty(weight).copy_(self.sharding.local(parameter, value))
        if is_first:
            entry[_GIVEN] = True

    def settle_average(self) -> None:
        """Adds the averages' last term, by the kernel that the next update would have used."""
        if self.owed_decay == 1:
            return
        groups, count = 1 + max(self.parameters.groups), len(self.parameters.tensors)
        hyper = Hyperparameters([_AT_REST] * groups, True, [0.0] * 3 * groups, [])
        absent: list[Any] = [None] * count
        if not ((layout := self._resting) and layout.holds(self.entries, hyper)):
            layout = self._resting = Layout(self._stock(id), hyper, absent, steps=False)
        layout.table.set_scalars(hyper.scalars, self.owed_decay, 1.0)
        layout.bind(Gradients([], absent), [False] * count)
        layout.table.measure()
        layout.table.update(0.0, partial(setattr, self, "owed_decay", 1.0))

    def settle_others(self) -> None:
        """Before we change weights that another optimizer has yet to take into its average."""
        for other in _every_state.others(self):
            may_owe = other.owed_decay != 1 or other.synchronize is not None
            if may_owe and not other.parameters.ids.isdisjoint(self.parameters.ids):
                if other.synchronize and (synchronize := other.synchronize()):
                    synchronize()
                other.settle_average()

    @torch.no_grad()
    def load(self, entries: Entries) -> None:
        """A loaded master replaces the one that other optimizers hold, so that there stays one."""
        for parameter, others in self._shared_masters().items():
            if (master := entries.get(parameter, {}).get("master")) is not None:
                for entry in others:
                    entry["master"] = master
        self.entries, self.owed_decay = defaultdict(dict, entries), 1.0
        self._layout = self._resting = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy builds its own table: this one holds addresses."""
        kept = {"entries": self.entries, "owed_decay": self.owed_decay}
        return State, (self.parameters, self.backend, self.sharding), kept

    def _stock(self, note: Any) -> Stock:
        shared = self._shared_masters()
        return Stock(self.parameters, self.entries, shared, self.sharding, self.backend, note)

    def _shared_masters(self) -> dict[Tensor, list[Entry]]:
        """The entries in which other live optimizers hold a master for one of our parameters."""
        found: dict[Tensor, list[Entry]] = defaultdict(list)
        for other in _every_state.others(self):
            for parameter in other.parameters.tensors:
                if id(parameter) in self.parameters.ids:
                    entry = other.entries.get(parameter, {})
                    found[parameter] += [entry] * (entry.get("master") is not None)
        return found

    @torch.no_grad()
    def _restart_averages(self) -> None:
        """An average that was allocated early must still start at the first update's weights."""
        for parameter in self.parameters.tensors:
            if is_given(entry := self.entries.get(parameter, {})):
                self._given.append(entry)
            elif "average" in entry:
                weight = self.sharding.local(parameter, parameter)
                entry["average"] = AVERAGE.allocate(weight, entry.get("master"))


def is_given(entry: Any) -> bool:
    """Whether the user has set this average, before the first update."""
    return isinstance(entry, dict) and _GIVEN in entry


_every_state = Registry[State]()
