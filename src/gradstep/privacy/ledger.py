"""What has been spent, and what may be."""

import json
import math
from collections import Counter, deque
from dataclasses import dataclass, field

from gradstep.privacy import accounting
from gradstep.privacy.accounting import Release
from gradstep.ranges import NOT_NEGATIVE, POSITIVE, check_count


@dataclass
class Ledger:
    releases: Counter[Release] = field(default_factory=Counter)
    lots: int = 0  # drawn so far
    draws: int = 0  # of noise. With a seed, these two are the positions of the generators.
    outgrown: set[Release] = field(default_factory=set)  # what lots cost before a further release
    _loaded: Counter[Release] = field(default_factory=Counter)

    def absorb(self, saved: "Ledger") -> None:
        """Takes in a checkpoint's ledger. No count goes down, so no seeded noise is used twice."""
        surplus = saved.releases - self.releases
        if surplus.total() == 1 and surplus.keys() <= self.outgrown and saved.draws < self.draws:
            surplus.clear()  # saved between two releases from one lot
        if surplus:
            # It is not our own past, so what we have spent ourselves comes on top.
            own = self.releases - self._loaded
            self._loaded |= saved.releases
            self.releases = self._loaded + own
        self.lots, self.draws = max(self.lots, saved.lots), max(self.draws, saved.draws)

    def to_text(self) -> str:
        """One string, which every way of saving an optimizer leaves whole."""
        releases = [[*release, count] for release, count in sorted(self.releases.items())]
        return json.dumps({"releases": releases, "lots": self.lots, "draws": self.draws})

    @classmethod
    def from_text(cls, text: str) -> "Ledger":
        try:
            saved, releases = json.loads(text), Counter[Release]()
            for rate, noise, count in saved["releases"]:
                rate, noise = (
                    accounting.RATE.check("rate", rate),
                    NOT_NEGATIVE.check("noise", noise),
                )
                releases[Release(rate, noise)] += check_count("count", count)
            lots, draws = (check_count(key, saved[key], least=0) for key in ("lots", "draws"))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the state's privacy ledger is damaged: {error!r}") from error
        return cls(releases, lots, draws)


class Budget:
    def __init__(self, epsilon: float, delta: float) -> None:
        self.epsilon = POSITIVE.check("epsilon", epsilon)
        self.delta = accounting.DELTA.check("delta", delta)
        self._known_to_fit = deque[Counter[Release]](maxlen=16)

    def check(self, releases: Counter[Release]) -> None:
        """Accounting takes longer than a step, so each look at the books clears many steps."""
        if any(releases <= known for known in self._known_to_fit):
            return
        for headroom in 8, 2, 1.25, 1.06, 1.015, 1.004, 1:
            ahead = Counter({kind: math.floor(n * headroom) for kind, n in releases.items()})
            if (epsilon := accounting.epsilon(ahead, self.delta)) <= self.epsilon:
                return self._known_to_fit.append(ahead)
        raise RuntimeError(
            f"this step would take epsilon to {epsilon:.6g}, past the privacy budget of "
            f"{self.epsilon:g} at delta {self.delta:g}. It was not taken, and training must stop."
        )

    def plan(self, releases: Counter[Release]) -> None:
        """Clears a whole run at once, if it fits."""
        if accounting.epsilon(releases, self.delta) <= self.epsilon:
            self._known_to_fit.append(releases)
