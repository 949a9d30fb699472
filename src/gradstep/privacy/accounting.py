"""From releases to epsilon and back, by the privacy loss distributions of `dp-accounting`."""

import math
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

from gradstep.extras import require
from gradstep.ranges import NOT_NEGATIVE, POSITIVE, Range, check_count

DELTA = Range(0, 1, "()")
RATE = Range(0, 1, "(]")

_ORDERS = [*range(2, 64), 64, 128, 256, 512, 1024]
_GRID = 1e-4  # dp-accounting's default
_MOST_KINDS = 32
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e7


class Release(NamedTuple):
    """The Gaussian mechanism on a Poisson sample. `noise` is relative to the sensitivity."""

    rate: float
    noise: float


def epsilon(releases: Counter[Release], delta: float) -> float:
    """An upper bound, for neighbours that differ by adding or removing one example."""
    return _epsilon(tuple(sorted(coarsened(releases).items())), DELTA.check("delta", delta))


def coarsened(releases: Counter[Release]) -> Counter[Release]:
    """Each kind of release takes time to account for, so a noise schedule is rounded down by 2%."""
    if len(releases) <= _MOST_KINDS:
        return +releases
    rounded = Counter[Release]()
    for (rate, noise), count in releases.items():
        rounded[Release(rate, noise and 1.02 ** math.floor(math.log(noise, 1.02) + 1e-9))] += count
    return +rounded


@lru_cache(maxsize=1024)
def _epsilon(releases: tuple[tuple[Release, int], ...], delta: float) -> float:
    if not releases:
        return 0.0
    if any(release.noise < _LEAST_NOISE**2 for release, _ in releases):
        return math.inf
    dp = require("dp_accounting", "privacy")
    events = [dp.SelfComposedDpEvent(_event(dp, release), count) for release, count in releases]
    event = dp.ComposedDpEvent(events)
    renyi = float(dp.rdp.RdpAccountant(_ORDERS).compose(event).get_epsilon(delta))
    # The tighter accountant would take hours over so many releases.
    if renyi > 1e6 or any(count > 10**6 for _, count in releases):
        return renyi
    # A grid that widens with epsilon keeps the time bounded. Rounding is always against us.
    grid = _GRID * 2 ** math.floor(math.log2(max(renyi / 8, 1)))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid)
    return min(renyi, float(accountant.compose(event).get_epsilon(delta)))


def _event(dp: Any, release: Release) -> Any:
    gaussian = dp.GaussianDpEvent(release.noise)
    return gaussian if release.rate == 1 else dp.PoissonSampledDpEvent(release.rate, gaussian)


def epsilon_for_noise(noise: float, delta: float, steps: int, rate: float) -> float:
    """What `steps` releases cost, each from a lot that takes an example with the chance `rate`."""
    release = Release(RATE.check("rate", rate), NOT_NEGATIVE.check("noise", noise))
    return epsilon(Counter({release: check_count("steps", steps, least=0)}), delta)


def noise_for_budget(epsilon: float, delta: float, steps: int, rate: float) -> float:
    """The least noise, within 0.1%, at which `steps` releases at this rate fit the budget."""
    target, delta = POSITIVE.check("epsilon", epsilon), DELTA.check("delta", delta)
    steps, rate = check_count("steps", steps), RATE.check("rate", rate)

    def excess(noise: float) -> float:
        return _epsilon(((Release(rate, noise), steps),), delta) - target

    low = high = 1.0
    while excess(high) > 0 and high < _MOST_NOISE:
        low, high = high, 2 * high
    while excess(low) <= 0 and low > _LEAST_NOISE:
        low, high = low / 2, low
    if excess(high) > 0 or excess(low) <= 0:
        raise ValueError(f"no noise from {_LEAST_NOISE} to {_MOST_NOISE:g} gives epsilon {target}")
    noise = float(require("scipy.optimize", "privacy").brentq(excess, low, high, rtol=2e-4))
    noise *= 1.0003  # to the safe side, and clear of the rounding in a noise / sqrt(k)
    while excess(noise) > 0:
        noise *= 1.0003
    return noise
