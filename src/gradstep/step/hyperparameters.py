"""The numbers that one step runs with."""

from collections.abc import Sequence
from typing import NamedTuple

from gradstep.aliases import Schedule
from gradstep.kernels.element import DECAY, RATE, Rule
from gradstep.ranges import FRACTION, NOT_NEGATIVE
from gradstep.step.specs import StateSpec


class GroupSpec(NamedTuple):
    """What is fixed in the kernels and the state of one parameter group."""

    rule: Rule
    flags: tuple[bool, ...]
    state: tuple[StateSpec, ...]  # what is stored of the rule's state. The rest reads as zero.


class Hyperparameters(NamedTuple):
    groups: list[GroupSpec]
    averaged: bool
    scalars: list[float]  # `width` of them for each group, as the kernels take them
    learning_rates: list[float]
    schedules: Sequence[Schedule | None] = ()  # of the learning rates
    decay_schedule: Schedule | None = None

    @property
    def width(self) -> int:
        return RATE + max(len(group.rule.scalars) for group in self.groups)

    def at(self, updates: int) -> "Hyperparameters":
        """The same, with the schedules' values at another count of updates."""
        scalars, rates = list(self.scalars), list(self.learning_rates)
        for group, schedule in enumerate(self.schedules):
            if schedule is not None:
                rates[group] = NOT_NEGATIVE.check("the learning rate lr", schedule(updates))
        scalars[RATE :: self.width] = rates
        if self.decay_schedule is not None:
            decay = FRACTION.check("average", self.decay_schedule(updates))
            scalars[DECAY :: self.width] = [decay] * len(rates)
        return self._replace(scalars=scalars, learning_rates=rates)
