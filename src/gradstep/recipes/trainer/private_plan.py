"""Settings for a private run that suit the size of its data set, which is all that they see."""

import math
from dataclasses import dataclass

import gradstep as gs
from gradstep.recipes.private import MOMENTUM
from gradstep.recipes.settings import DEFAULT_EPSILON, PrivateSettings

# Tramer and Boneh's, for 60,000 examples.
_EPOCHS = 40
_LARGEST_LOT = 2048
_LONGEST_STRIDE = 0.4  # lr * clip

_DRIFT = 0.14  # the deviation that a whole run's noise may add to a weight

_IMAGES_PER_STOP = 20_000  # training on these takes several times as long as accounting
_FEWEST_STOPS, _MOST_STOPS = 4, 20


@dataclass(frozen=True)
class Plan:
    examples: int
    lot_size: int
    steps: int
    clip: float
    noise: float
    lr: float
    delta: float
    epsilon: float | None  # the budget, unless the noise was given

    def epsilon_after(self, steps: int) -> float:
        rate = self.lot_size / self.examples
        return gs.privacy.epsilon_for_noise(self.noise, self.delta, steps, rate)

    def stops(self) -> list[int]:
        """The steps after which to measure. Epsilon grows as their root, so they go as squares."""
        wanted = self.steps * self.lot_size // _IMAGES_PER_STOP
        count = min(max(wanted, _FEWEST_STOPS), _MOST_STOPS)
        return sorted({0, *(max(1, self.steps * n**2 // count**2) for n in range(1, count + 1))})


def make_plan(settings: PrivateSettings, examples: int) -> Plan:
    """Fills in whatever the settings leave open."""
    lot_size = settings.lot_size or min(_LARGEST_LOT, math.ceil(examples / 4))
    if lot_size > examples:
        raise ValueError(f"--lot-size {lot_size} is more than the {examples:,} training images")
    steps = settings.steps or _EPOCHS * (examples // lot_size)
    # At 1 / examples, delta would allow one example to be published whole.
    delta = settings.delta or 1 / 10 ** max(5, len(str(examples)))
    noise, epsilon = settings.noise, settings.epsilon
    if noise is None:
        epsilon = epsilon or DEFAULT_EPSILON
        noise = gs.privacy.noise_for_budget(epsilon, delta, steps, lot_size / examples)
    # Small lots average less of the noise away, so they need shorter steps.
    stride = _DRIFT * (1 - MOMENTUM) * lot_size / (noise * math.sqrt(steps))
    lr = settings.lr or float(f"{min(stride, _LONGEST_STRIDE) / settings.clip:.2g}")
    return Plan(examples, lot_size, steps, settings.clip, noise, lr, delta, epsilon)
