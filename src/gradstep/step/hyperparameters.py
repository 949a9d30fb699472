"""The numbers that one step runs with."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradstep.aliases import Schedule
from gradstep.kernels.element import DECAY, RATE, Variant, trace_of
from gradstep.kernels.rule import Rule
from gradstep.kernels.stages import Trace
from gradstep.ranges import FRACTION, NOT_NEGATIVE
from gradstep.step.specs import AVERAGE, GRADIENT, MASTER, ShapedSpec, StateSpec


class GroupSpec(NamedTuple):
    """What is fixed in the kernels and the state of one parameter group."""

    rule: Rule
    flags: tuple[Any, ...]
    state: tuple[StateSpec, ...]  # what is stored of the rule's state. The rest reads as zero.
    is_sparse: bool = False  # whether it leaves alone what a sparse gradient does not store
    is_compact: bool = False
    packed: tuple[str, ...] = ()  # the states that it keeps in 8 bits, in the rule's order

    def trace(self) -> Trace:
        return trace_of(Variant(self.rule, self.flags, torch.float32, averaged=False))

    def columns(self) -> dict[str, StateSpec]:
        """The tensors that a kernel may walk beside a weight, in the order of its columns."""
        return dict(_columns(self.rule.states))

    def shaped(self, parameter: Tensor) -> dict[str, ShapedSpec]:
        """What the rule's tensor functions keep for a parameter."""
        if not (calls := self.trace().calls):
            return {}
        states = filter(None, (call.callee.state for call in calls))
        shapes = (item for state in states for item in state(tuple(parameter.shape)).items())
        taken = {"step", MASTER.name, AVERAGE.name, GRADIENT.name, *self.rule.arguments}
        specs = {}
        for name, shape in shapes:
            if name in taken or name in specs:
                raise TypeError(f"a tensor function's state {name!r} needs a name of its own")
            specs[name] = ShapedSpec(name, shape=tuple(shape))
        return specs

    def check_shape(self, parameter: Tensor, name: str) -> None:
        least = max((call.callee.ndim for call in self.trace().calls), default=0)
        if parameter.ndim < least:
            raise ValueError(
                f"{name} has shape {tuple(parameter.shape)}, and {self.rule.function.__name__} "
                f'needs at least {least} dimensions. Put it in a group with another "rule", as '
                "gs.MuonAdamW does."
            )
        self.shaped(parameter)


@cache
def _columns(states: tuple[str, ...]) -> dict[str, StateSpec]:
    return {spec.name: spec for spec in (MASTER, AVERAGE, *map(StateSpec, states))}


class Hyperparameters(NamedTuple):
    groups: list[GroupSpec]
    averaged: bool
    scalars: list[float]  # `width` of them for each group, as the kernels take them
    learning_rates: list[float]
    schedules: Sequence[Schedule | None] = ()  # of the learning rates
    decay_schedule: Schedule | None = None
    largest_norm: float = sys.float_info.max  # of a gradient that the rules can take
    skip_spikes: float | None = None

    @property
    def width(self) -> int:
        return RATE + max(len(group.rule.scalars) for group in self.groups)

    @property
    def decay(self) -> float:
        """Of the average. It is 1, which moves nothing, without one."""
        return self.scalars[DECAY] if self.averaged else 1.0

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
