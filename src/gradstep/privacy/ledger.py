"""What has been spent, and what may be."""

import json
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradstep.privacy import accounting
from gradstep.privacy.accounting import Release
from gradstep.ranges import NOT_NEGATIVE, POSITIVE, check_count


class Run(NamedTuple):
    """The releases of one `Privacy` object. Of two records of it, the later has more `draws`."""

    draws: int
    releases: Counter[Release]


@dataclass
class Ledger:
    """Releases are filed by run, so that ledgers merge with none lost and none counted twice."""

    runs: dict[str, Run] = field(default_factory=dict)
    lots: int = 0  # drawn so far
    draws: int = 0  # of noise. With a seed, these two are the positions of the generators.

    @property
    def releases(self) -> Counter[Release]:
        return total(self.runs)

    def merge(self, runs: dict[str, Run]) -> None:
        for name, run in runs.items():
            if name not in self.runs or self.runs[name].draws < run.draws:
                self.runs[name] = run

    def absorb(self, saved: "Ledger") -> None:
        """Takes in a checkpoint's ledger. No count goes down, so no seeded noise is used twice."""
        self.merge(saved.runs)
        self.lots, self.draws = max(self.lots, saved.lots), max(self.draws, saved.draws)

    def to_json(self) -> dict[str, Any]:
        runs = {name: [run.draws, _rows(run.releases)] for name, run in sorted(self.runs.items())}
        return dict(releases=_rows(self.releases), lots=self.lots, draws=self.draws, runs=runs)

    @classmethod
    def from_text(cls, text: str) -> "Ledger":
        try:
            saved = json.loads(text)
            lots, draws = (check_count(key, saved[key], least=0) for key in ("lots", "draws"))
            runs = saved.get("runs", {"unnamed": [draws, saved["releases"]]})
            ledger = cls(
                {name: Run(n, _read(rows)) for name, (n, rows) in runs.items()}, lots, draws
            )
            if ledger.releases != _read(saved["releases"]):
                raise ValueError("its runs do not add up to its releases")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the state's privacy ledger is damaged: {error!r}") from error
        return ledger


def total(runs: dict[str, Run]) -> Counter[Release]:
    return sum((run.releases for run in runs.values()), Counter())


def _rows(releases: Counter[Release]) -> list[list[float]]:
    return [[*release, count] for release, count in sorted(releases.items())]


def _read(rows: Any) -> Counter[Release]:
    releases = Counter[Release]()
    for rate, noise, count in rows:
        release = Release(accounting.RATE.check("rate", rate), NOT_NEGATIVE.check("noise", noise))
        releases[release] += check_count("count", count)
    return releases


class Budget:
    def __init__(self, epsilon: float, delta: float) -> None:
        self.epsilon = POSITIVE.check("epsilon", epsilon)
        self.delta = accounting.DELTA.check("delta", delta)
        self._known_to_fit = deque[Counter[Release]](maxlen=16)

    def fits(self, releases: Counter[Release]) -> bool:
        """Accounting takes longer than a step, so each look at the ledger clears many steps."""
        releases = accounting.coarsened(releases)
        if any(releases <= known for known in self._known_to_fit):
            return True
        for headroom in 8, 2, 1.25, 1.06, 1.015, 1.004, 1:
            ahead = Counter({kind: math.floor(n * headroom) for kind, n in releases.items()})
            if self.plan(ahead):
                return True
        return False

    def check(self, releases: Counter[Release]) -> None:
        if self.fits(releases):
            return
        epsilon = accounting.epsilon(releases, self.delta)
        raise RuntimeError(
            f"this step would take epsilon to {epsilon:.6g}, past the privacy budget of "
            f"{self.epsilon:g} at delta {self.delta:g}. It was not taken, and training must stop. "
            "Epsilon includes loaded checkpoints, and earlier private training of these parameters."
        )

    def plan(self, releases: Counter[Release]) -> bool:
        """Clears a whole run at once, if it fits."""
        if fits := accounting.epsilon(releases, self.delta) <= self.epsilon:
            self._known_to_fit.append(releases)
        return fits
