"""The numbers that a step runs with, read anew each time since users and schedulers change them."""

import math
import sys
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from gradstep.aliases import Group, Schedule
from gradstep.kernels.element import Rule, Variant
from gradstep.ranges import BELOW_ONE, CLIP_NORM, FINITE, FRACTION, NOT_NEGATIVE, Range
from gradstep.step.identity import same_objects

# What a name means in every rule. A class overrides these in its `ranges`.
_USUAL_RANGES = {
    **dict.fromkeys(("eps", "momentum", "weight_decay"), NOT_NEGATIVE),
    **dict.fromkeys(("beta1", "beta2"), BELOW_ONE),
}
_NO_CLIP = sys.float_info.max

InitialState = Callable[[Group], dict[str, float]]


class Layout(NamedTuple):
    """What a group's hyperparameters decide about its rows in the table."""

    flags: tuple[bool, ...]
    state: dict[str, float]  # the state that is stored, with its initial values


class GroupReader:
    """Those of one group, checked."""

    def __init__(
        self, group: Group, rule: Rule, ranges: Mapping[str, Range], replicas: int
    ) -> None:
        self._given = {} if "replicas" in group else {"replicas": float(replicas)}
        self.group, self._rule, self._ranges = group, rule, {**_USUAL_RANGES, **ranges}
        self.schedule: Schedule | None = None
        self.values: list[float] = []  # the rule's scalars, without the rate
        self._layout = Layout((), {})
        self._shown_rate = math.nan
        self._last_read: object = None
        keys = [self._key(x) for x in (*rule.scalars[1:], *rule.flags) if x not in self._given]
        self.fetch = itemgetter(*keys) if keys else _nothing

    def refresh(self, initial_state: InitialState) -> Layout:
        """Brings `values` up to date."""
        group = self.group
        if (read := self.fetch(group)) != self._last_read:
            self.values = list(map(self._checked, self._rule.scalars[1:]))
            flags = tuple(bool(group[name]) for name in self._rule.flags)
            self._layout = Layout(flags, initial_state(group))
            self._last_read = read if _is_constant(read) else None
        return self._layout

    def rate(self, updates: int) -> float:
        self.adopt_schedule()
        group = self.group
        rate = group["lr"]
        if self.schedule is not None:
            if "initial_lr" in group or rate != self._shown_rate:
                raise RuntimeError(
                    "lr is a function of the number of updates, and a scheduler or an assignment "
                    "to group['lr'] sets it too. Use one of the two."
                )
            rate = self.schedule(updates)
        return NOT_NEGATIVE.check("the learning rate lr", rate)

    def adopt_schedule(self) -> None:
        """Takes a function out of `group["lr"]`, where torch's neighbours expect a number."""
        if callable(schedule := self.group["lr"]):
            rate = NOT_NEGATIVE.check("the learning rate lr", schedule(0))
            self.schedule = schedule
            self.show(rate)

    def show(self, rate: float) -> float:
        """Under a schedule, `group["lr"]` shows the last update's rate, for loggers to read."""
        before = self._shown_rate
        if self.schedule is not None:
            self.group["lr"] = self._shown_rate = rate
        return before

    def unshow(self, earlier: float) -> None:
        """After a skip, unless the user has set another rate since."""
        if self.group["lr"] is self._shown_rate:
            self.show(earlier)

    def inherit(self, old: "GroupReader") -> None:
        """A copy of a group that takes its place goes on with its schedule."""
        if self.group["lr"] is old._shown_rate:
            self.schedule, self._shown_rate = old.schedule, old._shown_rate

    def restore(self, saved: Group) -> None:
        """Takes a checkpoint's values. A schedule stays in charge of the rate."""
        self.adopt_schedule()
        self.group.update(saved)
        if self.schedule is not None:
            self.group.pop("initial_lr", None)
            self.show(float(saved["lr"]))

    def _key(self, name: str) -> str:
        """`beta1` and `beta2` are found in torch's `betas`."""
        key = "betas" if name in ("beta1", "beta2") and name not in self.group else name
        if key not in self.group:
            raise ValueError(f"the rule takes {name}, but the optimizer has no {key}")
        return key

    def _checked(self, name: str) -> float:
        if name in self._given:
            return self._given[name]
        allowed = self._ranges.get(name, FINITE)
        if self._key(name) == name:
            return allowed.check(name, self.group[name])
        betas, index = self.group["betas"], int(name[-1]) - 1
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
        return allowed.check(f"betas[{index}]", betas[index])


class Hyperparameters(NamedTuple):
    """All of an optimizer's settings at one step."""

    scalars: list[float]  # as a table takes them
    rates: list[float]
    layouts: list[Layout]
    averaged: bool


class Settings:
    """Those of a whole optimizer. While nothing changes, they are not checked again."""

    def __init__(self, rule: Rule, ranges: Mapping[str, Range], replicas: int) -> None:
        self._rule, self._context = rule, (rule, ranges, replicas)
        self._groups: list[Group] = []
        self._known: list[GroupReader] = []
        self._last: tuple[list[Any], Hyperparameters] | None = None

    def check(self, group: Group, initial_state: InitialState) -> None:
        """Tries a group that is not yet ours. A fault in a user's rule shows here, too."""
        trial = GroupReader(dict(group), *self._context)
        flags = trial.refresh(initial_state).flags
        trial.rate(0)
        Variant(self._rule, flags, torch.float32, averaged=False).program(torch.float32)

    def follow(self, groups: list[Group]) -> list[GroupReader]:
        if not same_objects(groups, self._groups):
            known = {id(each.group): each for each in self._known}
            earlier, self._known = (
                self._known,
                [known.get(id(group)) or GroupReader(group, *self._context) for group in groups],
            )
            for each, old in zip(self._known, earlier, strict=False):
                if id(each.group) not in known:
                    each.inherit(old)
            self._groups, self._last = list(groups), None
        return self._known

    def read(self, optimizer: Any, updates: int) -> Hyperparameters:
        clip_norm, average = optimizer.clip_norm, optimizer.average
        known, seen = self.follow(optimizer.param_groups), [clip_norm, average]
        for each in known:
            seen += each.group["lr"], each.schedule, each.fetch(each.group)
        if self._last is not None and self._last[0] == seen:
            return self._last[1]

        bound = _NO_CLIP if clip_norm is None else CLIP_NORM.check("clip_norm", clip_norm)
        decay = average(updates) if callable(average) else average
        shared = min(bound, _NO_CLIP), 0.0 if average is None else FRACTION.check("average", decay)
        reading = Hyperparameters([], [], [], average is not None)
        for each in known:
            reading.layouts.append(each.refresh(optimizer.initial_state))
            reading.rates.append(rate := each.rate(updates))
            reading.scalars.extend((*shared, rate, *each.values))
        # Under a scheduler the next reading will differ anyway, so spare the search.
        steady = self._last is None or self._last[1].rates == reading.rates
        self._last = (seen if steady and _is_constant(tuple(seen)) else [], reading)
        return reading

    def is_constant_rate(self, group: Group) -> bool:
        known = next(each for each in self._known if each.group is group)
        return known.schedule is None and not callable(group["lr"])

    def read_layouts(self, optimizer: Any) -> Hyperparameters:
        """A reading to allocate state by, for which the rates may be anything."""
        known = self.follow(optimizer.param_groups)
        layouts = [each.refresh(optimizer.initial_state) for each in known]
        return Hyperparameters([], [], layouts, optimizer.average is not None)

    def show(self, rates: list[float]) -> list[float]:
        """Shows the rates of a step. Returns those that they replace, to put back after a skip."""
        return list(map(GroupReader.show, self._known, rates))

    def unshow(self, earlier: list[float]) -> None:
        for each, rate in zip(self._known, earlier, strict=False):
            each.unshow(rate)


def _nothing(group: Group) -> tuple[()]:
    return ()


def _is_constant(value: Any) -> bool:
    """A function, a tensor or a list can give another number while it stays equal to itself."""
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float)
