"""Reads a group's hyperparameters at each step, since users and schedulers change them."""

import math
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from gradstep.kernels.element import Rule

Group = dict[str, Any]
Schedule = Callable[[int], float]
Rate = float | Tensor | Schedule


class Range(NamedTuple):
    """The values that a hyperparameter may take. `ends` says which bounds are among them."""

    low: float
    high: float
    ends: str = "[)"

    def check(self, name: str, value: Any) -> float:
        if isinstance(value, str | bool) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, not {value!r}")
        number = float(value)
        if not (
            self.low < number < self.high
            or (number == self.low and self.ends[0] == "[")
            or (number == self.high and self.ends[1] == "]")
        ):
            allowed = f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
            negative = " (it is negative)" if number < 0 <= self.low else ""
            raise ValueError(f"{name} must be in {allowed}, not {number!r}{negative}")
        return number


FINITE = Range(-math.inf, math.inf, "()")
NOT_NEGATIVE = Range(0, math.inf)
POSITIVE = Range(0, math.inf, "()")
BELOW_ONE = Range(0, 1)
FRACTION = Range(0, 1, "[]")
CLIP_NORM = Range(0, math.inf, "(]")

# What a name means in every rule. A class overrides these in its `ranges`.
_USUAL_RANGES = {
    **dict.fromkeys(("eps", "momentum", "weight_decay"), NOT_NEGATIVE),
    **dict.fromkeys(("beta1", "beta2"), BELOW_ONE),
}


def check_count(name: str, value: Any) -> int:
    if Range(1, math.inf).check(name, value) != int(value):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(value)


class Layout(NamedTuple):
    """What a group's hyperparameters decide about its rows in the table."""

    flags: tuple[bool, ...]
    state: dict[str, float]  # the state that is stored, with its initial values


class Hyperparameters:
    """Of one group."""

    def __init__(self, group: Group, rule: Rule) -> None:
        self.group, self._rule = group, rule
        self.schedule: Schedule | None = None
        self.values: list[float] = []  # the rule's scalars, without the rate
        self.layout = Layout((), {})
        self._scheduled_rate = math.nan
        self._last_read: object = None
        keys = [self._key(name) for name in (*rule.scalars[1:], *rule.flags)]
        self._fetch = itemgetter(*keys) if keys else _nothing

    def is_of(self, group: Group) -> bool:
        return self.group is group

    def rate(self, updates: int) -> float:
        lr = self.group["lr"]
        if callable(lr):
            self.adopt_schedule()
        if self.schedule is not None:
            if "initial_lr" in self.group or self.group["lr"] != self._scheduled_rate:
                raise RuntimeError(
                    "lr is a function of the number of updates, and a scheduler or an assignment "
                    "to group['lr'] sets it too. Use one of the two."
                )
            lr = self.schedule(updates)
        if type(lr) is float and 0 <= lr < math.inf:
            return lr
        return NOT_NEGATIVE.check("the learning rate lr", lr)

    def show(self, rate: float) -> None:
        """Under a schedule, `group["lr"]` shows the last update's rate, for loggers to read."""
        if self.schedule is not None:
            self.group["lr"] = self._scheduled_rate = rate

    def refresh(
        self, ranges: Mapping[str, Range], initial_state: Callable[[Group], dict[str, float]]
    ) -> None:
        group, rule = self.group, self._rule
        read = self._fetch(group)
        if read == self._last_read:
            return
        values = [
            ranges.get(name, _USUAL_RANGES.get(name, FINITE)).check(*self._labelled(name))
            for name in rule.scalars[1:]
        ]
        self.layout = Layout(tuple(bool(group[name]) for name in rule.flags), initial_state(group))
        self.values = values
        # A tensor or a list can change in place, which a comparison with itself would miss.
        self._last_read = read if _is_immutable(read) else None

    def adopt_schedule(self) -> None:
        """Takes a function out of `group["lr"]`, where torch's neighbours expect a number."""
        if callable(schedule := self.group["lr"]):
            rate = NOT_NEGATIVE.check("the learning rate lr", schedule(0))
            self.schedule = schedule
            self.show(rate)

    def restore(self, settings: Group) -> None:
        """Takes a checkpoint's settings. A schedule stays in charge of the rate."""
        self.adopt_schedule()
        self.group.update(settings)
        if self.schedule is not None:
            self.group.pop("initial_lr", None)
            self.show(float(settings["lr"]))

    def _key(self, name: str) -> str:
        """`beta1` and `beta2` are found in torch's `betas`."""
        key = "betas" if name in ("beta1", "beta2") and name not in self.group else name
        if key not in self.group:
            raise ValueError(f"the rule takes {name}, but the optimizer has no {key}")
        return key

    def _labelled(self, name: str) -> tuple[str, Any]:
        if self._key(name) == name:
            return name, self.group[name]
        betas, index = self.group["betas"], int(name[-1]) - 1
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
        return f"betas[{index}]", betas[index]


def _nothing(group: Group) -> tuple[()]:
    return ()


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return isinstance(value, int | float)
