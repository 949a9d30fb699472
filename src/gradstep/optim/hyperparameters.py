"""Reads and checks the hyperparameters at each step, since users and schedulers change them."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from gradstep.aliases import Group, Schedule
from gradstep.kernels.element import RATE
from gradstep.kernels.rule import Rule
from gradstep.ranges import BELOW_ONE, CLIP_NORM, FINITE, FRACTION, NOT_NEGATIVE, POSITIVE, Range
from gradstep.step.hyperparameters import GroupSpec, Hyperparameters
from gradstep.step.identity import same_objects
from gradstep.step.specs import StateSpec

# What a name means in every rule. A class overrides these in its `ranges`.
_USUAL_RANGES = {
    **dict.fromkeys(("eps", "momentum", "weight_decay"), NOT_NEGATIVE),
    **dict.fromkeys(("beta1", "beta2"), BELOW_ONE),
}
_NO_CLIP = sys.float_info.max

InitialState = Callable[[Group], dict[str, float]]
Evaluation = Callable[[torch.Tensor, Mapping[str, torch.Tensor], Group], torch.Tensor]


class Algorithm(NamedTuple):
    """What an optimizer class gives to a group."""

    name: str
    rule: Rule
    defaults: Group
    ranges: Mapping[str, Range]
    initial_state: InitialState | None  # None for the optimizer's own, which would make a cycle
    is_sparse: Callable[[Group], bool]
    evaluation_weights: Evaluation | None
    wide_state: Callable[[Group], Collection[str]]


class GroupReader:
    """The hyperparameters of one group, checked."""

    def __init__(self, group: Group, algorithm: Algorithm, replicas: int, compact: bool) -> None:
        self.group, self.algorithm, self._compact = group, algorithm, compact
        self.schedule: Schedule | None = None
        self.shown_rate = math.nan
        self.values: list[float] = []  # the rule's scalars, without the learning rate
        self._given = {} if "replicas" in group else {"replicas": float(replicas)}
        self._spec = GroupSpec(rule := algorithm.rule, (), ())
        self._last_read: object = None
        keys = [self._key(x) for x in (*rule.scalars[1:], *rule.flags) if x not in self._given]
        self.fetch = itemgetter(*keys) if keys else _nothing

    def refresh(self, own_initial_state: InitialState) -> GroupSpec:
        """Brings `values` up to date."""
        group, (name, rule, _, _, initial_state, is_sparse, *_) = self.group, self.algorithm
        if group.get("rule", name) != name:
            raise ValueError(f"a group's rule cannot change, and this one has {name}'s state")
        if (read := self.fetch(group)) != self._last_read:
            self.values = list(map(self._checked, rule.scalars[1:]))
            starts = (initial_state or own_initial_state)(group)
            state = tuple(StateSpec(*item) for item in starts.items())
            flags = tuple((_frozen if x in rule.settings else bool)(group[x]) for x in rule.flags)
            self._spec = GroupSpec(rule, flags, state, is_sparse(group), *self._packing(starts))
            if self._spec.is_sparse and self._spec.trace().calls:
                raise TypeError(f"{name} calls a tensor function, so it cannot be sparse")
            if self._spec.is_sparse and rule.reads_spread:
                raise TypeError(f"{name} reads spread, which is dense, so it cannot be sparse")
            self._last_read = read if _is_constant(read) else None
        return self._spec

    def _packing(self, stored: Collection[str]) -> tuple[bool, tuple[str, ...]]:
        rule = self.algorithm.rule
        if not self._compact:
            return False, ()
        if rule.states and not rule.kinds:
            raise ValueError(
                f"compact=True must know what the state of {self.algorithm.name} holds: annotate "
                f"{rule.states[0]} in its rule as gs.ops.Signed or gs.ops.Square"
            )
        wide = self.algorithm.wide_state(self.group)
        return True, tuple(name for name, _ in rule.kinds if name in stored and name not in wide)

    def learning_rate(self, updates: int) -> float:
        self.adopt_schedule()
        group = self.group
        rate = group["lr"]
        if self.schedule is not None:
            if "initial_lr" in group or rate != self.shown_rate:
                raise RuntimeError(
                    "lr is a function of the number of updates, and a scheduler or an assignment "
                    "to group['lr'] sets it too. Use one of the two."
                )
            rate = self.scaled(self.schedule)(updates)
        return NOT_NEGATIVE.check("the learning rate lr", rate)

    def scaled(self, schedule: Schedule) -> Schedule:
        """timm's groups leave their "lr_scale" to whatever schedules the rate."""
        if (scale := self.group.get("lr_scale")) is None:
            return schedule
        return partial(_scaled_rate, schedule, NOT_NEGATIVE.check("lr_scale", scale))

    def adopt_schedule(self) -> None:
        """Takes a function out of `group["lr"]`, where torch's neighbours expect a number."""
        if callable(schedule := self.group["lr"]):
            rate = NOT_NEGATIVE.check("the learning rate lr", self.scaled(schedule)(0))
            self.schedule = schedule
            self.group["lr"] = self.shown_rate = rate

    def show(self, rate: float) -> None:
        """Under a schedule, `group["lr"]` shows the last update's rate, unless the user set it."""
        if self.schedule is not None and self.group["lr"] == self.shown_rate:
            self.group["lr"] = self.shown_rate = rate

    def restore(self, saved: Group) -> None:
        """Takes a checkpoint's values. A schedule stays in charge of the learning rate."""
        self.adopt_schedule()
        self.group.update(saved)
        if self.schedule is not None:
            self.group.pop("initial_lr", None)
            self.group["lr"] = self.shown_rate = float(saved["lr"])

    def _key(self, name: str) -> str:
        """`beta1` and `beta2` are found in torch's `betas`."""
        key = "betas" if name in ("beta1", "beta2") and name not in self.group else name
        if key not in self.group:
            raise ValueError(f"the rule takes {name}, but the optimizer has no {key}")
        return key

    def _checked(self, name: str) -> float:
        if name in self._given:
            return self._given[name]
        allowed = self.algorithm.ranges.get(name) or _USUAL_RANGES.get(name, FINITE)
        if self._key(name) == name:
            return allowed.check(name, self.group[name])
        betas, index = self.group["betas"], int(name[-1]) - 1
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
        return allowed.check(f"betas[{index}]", betas[index])


class HyperparameterReader:
    """Those of a whole optimizer. While nothing changes, they are not checked again."""

    def __init__(
        self, own: Algorithm, replicas: int, compact: bool, options: tuple[Any, Any, Any]
    ) -> None:
        self.compact, (self.clip_norm, self.average, self.skip_spikes) = compact, options
        self.own, self.algorithms = own, {own.name: own}  # by name
        self.readers: list[GroupReader] = []
        self.has_schedules = self.has_evaluation_weights = False
        self._replicas, self._groups = replicas, list[Group]()
        self._last: tuple[list[Any], Hyperparameters] | None = None

    def algorithm_of(self, group: Group) -> Algorithm:
        if (name := group.get("rule", self.own.name)) not in self.algorithms:
            raise ValueError(f"a group with the rule {name!r} must come through add_param_group")
        return self.algorithms[name]

    def check(self, group: Group, algorithm: Algorithm, initial_state: InitialState) -> GroupSpec:
        """Tries a group that is not yet ours. A fault in a user's rule shows here, too."""
        trial = GroupReader(dict(group), algorithm, self._replicas, self.compact)
        spec = trial.refresh(initial_state)
        trial.learning_rate(0)
        spec.trace()
        return spec

    def follow(self, groups: list[Group]) -> list[GroupReader]:
        if not same_objects(groups, self._groups):
            known = {id(each.group): each for each in self.readers}
            readers = [
                known.get(id(group))
                or GroupReader(group, self.algorithm_of(group), self._replicas, self.compact)
                for group in groups
            ]
            for new, old in zip(readers, self.readers, strict=False):
                # A copy of a group that takes its place goes on with its schedule.
                if id(new.group) not in known and new.group["lr"] is old.shown_rate:
                    new.schedule, new.shown_rate = old.schedule, old.shown_rate
            self.readers, self._groups, self._last = readers, list(groups), None
            self.has_evaluation_weights = any(x.algorithm.evaluation_weights for x in readers)
        return self.readers

    def read(
        self, groups: list[Group], updates: int, initial_state: InitialState
    ) -> Hyperparameters:
        clip_norm, average = self.clip_norm, self.average
        readers, seen = self.follow(groups), [clip_norm, average, self.skip_spikes]
        for each in readers:
            group = each.group
            seen += group["lr"], each.schedule, group.get("rule"), each.fetch(group)
        if self._last is not None and self._last[0] == seen:
            return self._last[1]

        if clip_norm == 0:
            raise ValueError("clip_norm must be in (0, inf], not 0. For no clipping, pass None.")
        bound = _NO_CLIP if clip_norm is None else CLIP_NORM.check("clip_norm", clip_norm)
        decay = average(updates) if callable(average) else average
        shared = min(bound, _NO_CLIP), 0.0 if average is None else FRACTION.check("average", decay)
        specs = [each.refresh(initial_state) for each in readers]
        rates = [each.learning_rate(updates) for each in readers]
        schedules = [each.schedule and each.scaled(each.schedule) for each in readers]
        decays = average if callable(average) else None
        spikes = self.skip_spikes
        spikes = None if spikes is None else POSITIVE.check("skip_spikes", spikes)
        limits = _largest_norm(groups, specs, bound), spikes
        hyper = Hyperparameters(specs, average is not None, [], rates, schedules, decays, *limits)
        room = hyper.width - RATE - 1
        for each, rate in zip(readers, rates, strict=True):
            hyper.scalars.extend((*shared, rate, *each.values, *[0.0] * (room - len(each.values))))
        # Under a scheduler the next reading will differ anyway, so spare the search.
        steady = self._last is None or self._last[1].learning_rates == rates
        self._last = (seen if steady and _is_constant(tuple(seen)) else [], hyper)
        self.has_schedules = any(schedules)
        return hyper

    def read_specs(self, groups: list[Group], initial_state: InitialState) -> Hyperparameters:
        """Enough to allocate state by, for which the learning rates may be anything."""
        specs = [each.refresh(initial_state) for each in self.follow(groups)]
        return Hyperparameters(specs, self.average is not None, [], [])

    def show(self, learning_rates: Sequence[float]) -> None:
        for each, rate in zip(self.readers, learning_rates, strict=False):
            each.show(rate)


def _scaled_rate(schedule: Schedule, scale: float, updates: int) -> float:
    return scale * NOT_NEGATIVE.check("the learning rate lr", schedule(updates))


def _largest_norm(groups: list[Group], specs: list[GroupSpec], clip_norm: float) -> float:
    """A gradient whose square overflows would leave its second moment, and so its weight, stuck."""
    largest = math.sqrt(torch.finfo(torch.float32).max)
    if clip_norm <= largest:
        return _NO_CLIP
    squaring = [g for g, spec in zip(groups, specs, strict=True) if spec.trace().squares_gradient]
    if all(p.dtype is torch.float64 for group in squaring for p in group["params"]):
        largest = math.sqrt(_NO_CLIP) if squaring else _NO_CLIP
    return largest if clip_norm > largest else _NO_CLIP


def _frozen(setting: Any) -> Any:
    """As a key of the cache of kernels."""
    setting = setting.tolist() if hasattr(setting, "tolist") else setting
    is_sequence = isinstance(setting, Sequence) and not isinstance(setting, str)
    return tuple(map(_frozen, setting)) if is_sequence else setting


def _nothing(group: Group) -> tuple[()]:
    return ()


def _is_constant(value: Any) -> bool:
    """A function, a tensor or a list can give another number while it stays equal to itself."""
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str)
