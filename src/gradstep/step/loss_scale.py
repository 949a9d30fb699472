"""Loss scaling, which keeps small fp16 gradients from rounding to zero."""

from dataclasses import dataclass
from typing import Literal

from gradstep.keywords import suggests_keywords
from gradstep.ranges import POSITIVE, Range, check_count

_START = 2.0**16
# 62 halvings apart, so that the whole range is tried before 100 skips in a row raise.
_FLOOR, _CEILING = 2.0**-14, 2.0**48


@suggests_keywords
@dataclass(frozen=True)
class DynamicScale:
    """A loss scale that finds its own level. The defaults are those of torch's `GradScaler`.

    The scale is multiplied by `growth_factor` after `growth_interval` good steps in a row, and by
    `backoff_factor` after `backoff_interval` skipped steps since its last change. This is only a
    policy: optimizers that are given the same one still have a scale each.

    TensorFlow 1's is `DynamicScale(backoff_factor=0.8, backoff_interval=2, floor=1)`.
    """

    init_scale: float = _START
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True
    floor: float = _FLOOR
    ceiling: float = _CEILING
    backoff_interval: int = 1

    def __post_init__(self) -> None:
        start = Range(0, 2.0**127, "(]").check("init_scale", self.init_scale)
        floor, ceiling = (
            POSITIVE.check("floor", self.floor),
            POSITIVE.check("ceiling", self.ceiling),
        )
        # A value that was left at its default gives way to those that were given.
        if start == _START:
            start = min(max(start, floor), ceiling)
        floor = min(floor, start) if floor == _FLOOR else floor
        ceiling = max(ceiling, start) if ceiling == _CEILING else ceiling
        Range(floor, ceiling, "[]").check("init_scale, between floor and ceiling,", start)
        vars(self).update(
            init_scale=start,
            floor=floor,
            ceiling=ceiling,
            growth_factor=Range(1, float("inf")).check("growth_factor", self.growth_factor),
            backoff_factor=Range(0, 1, "(]").check("backoff_factor", self.backoff_factor),
            growth_interval=check_count("growth_interval", self.growth_interval),
            backoff_interval=check_count("backoff_interval", self.backoff_interval),
        )


LossScale = float | DynamicScale | Literal["auto"] | None

# Example losses are summed, not averaged, so their gradients start out larger by the batch size.
_PRIVATE_SCALE = 128.0


class LossScaler:
    """One optimizer's loss scale. Under privacy it `is_fixed`."""

    def __init__(self, option: LossScale, is_fixed: bool) -> None:
        if isinstance(option, DynamicScale) and not option.enabled:
            option = None
        self.automatic = isinstance(option, str) and option == "auto"
        self.explicit = option is not None and not self.automatic
        if is_fixed and self.automatic:
            option = _PRIVATE_SCALE
        self.policy = DynamicScale() if self.automatic and not is_fixed else None
        if isinstance(option, DynamicScale):
            self.policy = option
        if self.policy is not None:
            self.scale = float(self.policy.init_scale)
        elif not (option is None or hasattr(option, "__float__")):
            raise ValueError(
                f"loss_scale must be 'auto', a number, a gs.DynamicScale or None, not {option!r}"
            )
        else:
            self.scale = 1.0 if option is None else POSITIVE.check("loss_scale", option)
        self.good_steps = self.bad_steps = 0

    @property
    def can_back_off(self) -> bool:
        """Whether a skip may only mean that a dynamic scale is still finding its level."""
        policy = self.policy
        return policy is not None and policy.backoff_factor < 1 and self.scale > policy.floor

    def adapt(self, applied: bool) -> None:
        policy = self.policy
        if policy is None:
            return
        if applied:
            self.good_steps += 1
            if self.good_steps >= policy.growth_interval:
                self.restart(self.scale * policy.growth_factor)
        else:
            self.good_steps, self.bad_steps = 0, self.bad_steps + 1
            if self.bad_steps >= policy.backoff_interval:
                self.restart(self.scale * policy.backoff_factor)

    def restart(self, scale: float, good_steps: int = 0, bad_steps: int = 0) -> None:
        """Moves a dynamic scale. A fixed one stays."""
        if self.policy is not None:
            self.scale = float(min(max(scale, self.policy.floor), self.policy.ceiling))
            self.good_steps, self.bad_steps = good_steps, bad_steps
