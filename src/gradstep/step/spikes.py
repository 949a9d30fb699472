"""`skip_spikes`: a gradient that is far larger than the recent ones is skipped."""

import math
from collections import deque
from collections.abc import Iterable

WINDOW, LEAST = 128, 64  # norms that are remembered, and that it takes to judge


class RecentNorms:
    """Those of skipped spikes count too, so that a lasting rise soon becomes the new level."""

    def __init__(self, norms: Iterable[float | None] = ()) -> None:
        self.norms = deque((norm for norm in norms if norm is not None), WINDOW)

    def padded(self) -> list[float | None]:
        """Always of one length, since torch loads a full state by a fresh optimizer's keys."""
        return [*self.norms, *[None] * (WINDOW - len(self.norms))]

    def threshold(self, deviations: float) -> float:
        norms, count = self.norms, len(self.norms)
        if count < LEAST:
            return math.inf
        mean = sum(norms) / count
        deviation = math.dist(norms, [mean] * count) / math.sqrt(count - 1)
        # Equal norms have no deviation, and their mean may round to just below them.
        return mean * (1 + 1e-12) + deviations * deviation
