"""The sampled Gaussian mechanism: its settings, its noise, and what each release is charged."""

import hashlib
import json
import math
import operator
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from gradstep.privacy.accounting import Release
from gradstep.privacy.ledger import Budget, Ledger, Run, total
from gradstep.privacy.randomness import Stream
from gradstep.ranges import NOT_NEGATIVE, POSITIVE, Range, check_count

LEAST_SECRET_SEED = 2**64
_RANGES = {"clip": POSITIVE, "noise": NOT_NEGATIVE}

# For each live layer, the mechanism that trained it last, which outlives its optimizer.
_trained_by = WeakKeyDictionary[nn.Module, "Mechanism"]()


class Mechanism:
    def __init__(
        self,
        examples: int,
        lot_size: float,
        clip: float,
        noise: float,
        per_tensor: bool,
        seed: int | None,
        budget: Budget | None,
    ) -> None:
        self.examples = check_count("examples", examples)
        Range(0, examples, "(]").check("lot_size", lot_size)
        self.lot_size = lot_size if isinstance(lot_size, int) else float(lot_size)
        self.rate = self.lot_size / self.examples
        self.clip, self.noise = POSITIVE.check("clip", clip), NOT_NEGATIVE.check("noise", noise)
        self.per_tensor, self.budget = bool(per_tensor), budget
        self.seed = None if seed is None else operator.index(seed)
        self.is_secret = self.seed is None or abs(self.seed) >= LEAST_SECRET_SEED
        if budget is not None and not self.is_secret:
            raise ValueError(
                "a seed below 2**64 can be guessed, and whoever guesses it can subtract the noise, "
                "so it cannot keep a budget. Leave the seed out, or make one with "
                "secrets.randbits(128) and keep it as secret as the data."
            )
        self.ledger = Ledger()
        self.awaits_tensors = False  # whether the noise has yet to grow with their number
        self._tensors = 1  # how many were trainable, when an optimizer last told us
        self._changed: dict[str, float] = {}
        # With a seed, a resumed run has the same name, and so the same ledger as an unbroken one.
        label = f"gradstep run {self.seed} {self.examples} {self.lot_size} {clip} {noise}"
        digest = hashlib.sha256(label.encode()).digest()
        self.name = secrets.randbits(48) if self.seed is None else int.from_bytes(digest[:6])

    def change(self, name: str, value: float) -> None:
        self._changed[name] = value = _RANGES[name].check(name, value)
        setattr(self, name, value)

    def meet_tensors(self, count: int) -> None:
        self._tensors = count or self._tensors
        if self.awaits_tensors and count:
            self.noise, self.awaits_tensors = self.noise * math.sqrt(count), False

    def take_over(self, layers: Sequence[nn.Module]) -> None:
        """Weights keep what an earlier `Privacy` has spent on them."""
        for earlier in {_trained_by.get(layer, self) for layer in layers} - {self}:
            runs = earlier.ledger.runs
            if earlier.seed == self.seed is not None:
                if self.is_secret and earlier.ledger.draws > self.ledger.draws:
                    raise RuntimeError(
                        "these parameters were trained with this seed before, so the same noise "
                        "would be used twice. Load its last checkpoint, or use a new seed."
                    )
                runs = {name: run for name, run in runs.items() if name not in self.ledger.runs}
            self.ledger.merge(runs)
        for layer in layers:
            _trained_by[layer] = self

    def charge(self, earlier: Counter[float], tensors: int) -> Counter[float]:
        """Books a release, or raises if it does not fit the budget.

        `earlier` counts the noise multipliers of the lot's releases so far. Returns the new count.
        """
        self.meet_tensors(tensors)
        now, runs = self._after_release(earlier, tensors)
        if self.budget is not None:
            self.budget.check(total(runs))
        self.ledger.runs, self.ledger.draws = runs, self.ledger.draws + 1
        return now

    def is_spent(self) -> bool:
        """Whether the budget would refuse a release on a new lot."""
        _, runs = self._after_release(Counter(), self._tensors)
        return self.budget is not None and not self.budget.fits(total(runs))

    def _after_release(
        self, earlier: Counter[float], tensors: int
    ) -> tuple[Counter[float], dict[str, Run]]:
        noise = self.noise if self.is_secret else 0.0
        now = earlier + Counter({noise: tensors if self.per_tensor else 1})
        name = f"{self.name:012x}" if noise else "unprotected"
        ledger, releases = self.ledger, Counter({self._as_one(now): 1})
        if name in ledger.runs:
            releases += ledger.runs[name].releases
        if earlier:
            releases -= Counter({self._as_one(earlier): 1})
        return now, ledger.runs | {name: Run(ledger.draws + 1, releases)}

    def add_noise(self, sums: Sequence[Tensor]) -> None:
        """For the release that was charged last."""
        if self.noise:
            stream = Stream(self.seed, "noise", self.ledger.draws)
            for values in sums:
                stream.add_noise(values, self.noise * self.clip)

    def terms(self) -> object:
        """What all ranks must have in common, for one charge to be true of all their examples."""
        settings = self.examples, self.lot_size, self.clip, self.noise, self.per_tensor
        budget = self.budget and (self.budget.epsilon, self.budget.delta)
        spent = sorted(self.ledger.releases.items()), self.ledger.lots, self.ledger.draws
        return settings, self.is_secret, budget, spent

    def save(self, unreleased_lots: int) -> str:
        """One string, which every way of saving an optimizer leaves whole."""
        ledger = replace(self.ledger, lots=self.ledger.lots - unreleased_lots)
        return json.dumps(ledger.to_json() | {"changed": self._changed})

    def load(self, text: str) -> None:
        ledger, changed = read(text)
        self.ledger.absorb(ledger)
        for name, value in changed.items():
            self.change(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets the ledger but not the seed, and goes on as a run of its own."""
        return vars(self) | {"seed": None, "name": secrets.randbits(48)}

    def _as_one(self, noises: Counter[float]) -> Release:
        """Releases from one lot share its sampling, so together they are one with less noise."""
        if not (least := min(noises)):
            return Release(self.rate, 0.0)
        count = sum(n * (least / noise) ** 2 for noise, n in noises.items())
        return Release(self.rate, least / math.sqrt(count))


def read(text: str) -> tuple[Ledger, dict[str, float]]:
    """A saved ledger, and the settings that were changed in mid-run."""
    ledger, changed = Ledger.from_text(text), json.loads(text).get("changed", {})
    return ledger, {
        k: r.check(f"the saved {k}", changed[k]) for k, r in _RANGES.items() if k in changed
    }
