"""Schedules for the learning rate `lr` and for the EMA's decay `average`.

A schedule is a function of n, the number of updates that have been applied. Any such function will
do. These check their arguments, and can be pickled.
"""

import math
from dataclasses import dataclass

from gradstep.aliases import Schedule
from gradstep.keywords import suggests_keywords
from gradstep.ranges import FRACTION, NOT_NEGATIVE, POSITIVE, Range

__all__ = ["average_warmup", "cosine", "inverse_time", "warmup"]


@suggests_keywords
@dataclass(frozen=True)
class warmup:
    """A linear warm-up, `lr * min(1, n / steps)`. `lr` may be a schedule, which runs meanwhile.

    Example:
        >>> import gradstep as gs
        >>> schedule = gs.schedules.warmup(0.1, steps=100)
        >>> [schedule(n) for n in (0, 50, 100, 1000)]
        [0.0, 0.05, 0.1, 0.1]
    """

    lr: float | Schedule
    steps: float

    def __post_init__(self) -> None:
        NOT_NEGATIVE.check("steps", self.steps)
        if not callable(self.lr):
            NOT_NEGATIVE.check("lr", self.lr)

    def __call__(self, n: int) -> float:
        lr = self.lr(n) if callable(self.lr) else self.lr
        return lr if n >= self.steps else lr * n / self.steps


@suggests_keywords
@dataclass(frozen=True)
class inverse_time:
    """`lr / (1 + k n)`, where n counts from `delay` on, and never less than `floor`.

    Example:
        >>> import gradstep as gs
        >>> schedule = gs.schedules.inverse_time(0.1, k=0.01, floor=0.025)
        >>> [schedule(n) for n in (0, 100, 1000)]
        [0.1, 0.05, 0.025]
    """

    lr: float
    k: float
    delay: float = 0
    floor: float = 0

    def __post_init__(self) -> None:
        _check_floor(self.lr, self.floor)
        NOT_NEGATIVE.check("k", self.k)
        NOT_NEGATIVE.check("delay", self.delay)

    def __call__(self, n: int) -> float:
        return max(self.floor, self.lr / (1 + self.k * max(0, n - self.delay)))


@suggests_keywords
@dataclass(frozen=True)
class cosine:
    """Half a cosine from `lr` down to `floor`, which it reaches after `steps` and then keeps.

    The first `warmup` of those steps rise in a line from 0 to `lr`, and the cosine starts there.

    Example:
        >>> import gradstep as gs
        >>> schedule = gs.schedules.cosine(0.1, steps=1100, warmup=100)
        >>> [schedule(n) for n in (0, 50, 100, 600, 1100)]
        [0.0, 0.05, 0.1, 0.05, 0.0]
    """

    lr: float
    steps: float
    floor: float = 0
    warmup: float = 0

    def __post_init__(self) -> None:
        _check_floor(self.lr, self.floor)
        Range(0, POSITIVE.check("steps", self.steps)).check("warmup", self.warmup)

    def __call__(self, n: int) -> float:
        if n < self.warmup:
            return self.lr * n / self.warmup
        progress = (n - self.warmup) / (self.steps - self.warmup)
        height = (1 + math.cos(math.pi * min(1, progress))) / 2
        return self.floor + (self.lr - self.floor) * height


@suggests_keywords
@dataclass(frozen=True)
class average_warmup:
    """`min(decay, (1 + n) / (10 + n))`, so that the EMA soon forgets the initial weights.

    Example:
        >>> import gradstep as gs
        >>> schedule = gs.schedules.average_warmup(0.999)
        >>> [schedule(n) for n in (0, 90, 10_000)]
        [0.1, 0.91, 0.999]
    """

    decay: float

    def __post_init__(self) -> None:
        FRACTION.check("decay", self.decay)

    def __call__(self, n: int) -> float:
        return min(self.decay, (1 + n) / (10 + n))


def _check_floor(lr: float, floor: float) -> None:
    Range(0, NOT_NEGATIVE.check("lr", lr), "[]").check("floor", floor)
