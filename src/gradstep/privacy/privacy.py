"""`gs.Privacy`: the settings of DP-SGD, its lots, and the books."""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.utils.data import IterableDataset

from gradstep.extras import require
from gradstep.privacy import accounting
from gradstep.privacy.accounting import Release
from gradstep.privacy.ledger import Budget, Ledger
from gradstep.privacy.lots import Collate, Lot
from gradstep.privacy.randomness import Stream
from gradstep.privacy.source import PrivateSource
from gradstep.ranges import NOT_NEGATIVE, POSITIVE, Range, check_count
from gradstep.roster import Roster
from gradstep.scaling import Scaler


class _Part(NamedTuple):
    """This rank draws only the examples whose index is `rank` modulo `ranks`."""

    rank: int
    ranks: int


class Privacy:
    """Makes an optimizer's gradient (sum of clipped example gradients + noise) / lot_size.

    Args:
        examples: The size of the data set, which is taken to be public.
        lot_size: The expected size of a lot.
        clip: The bound on the norm of one example's gradient.
        noise: The noise's deviation, in units of `clip`. 0 is for tests, and protects nothing.
        per_tensor: Clips each of the K tensors alone, which is charged as noise / sqrt(K).
        seed: Makes a run repeat. It is as secret as the data, and serves one run only.
        budget: An (epsilon, delta) that no step may pass.
    """

    def __init__(
        self,
        examples: int,
        lot_size: float,
        clip: float,
        noise: float,
        per_tensor: bool = False,
        seed: int | None = None,
        budget: tuple[float, float] | None = None,
    ) -> None:
        require("cryptography", "privacy")
        self._examples = check_count("examples", examples)
        Range(0, examples, "(]").check("lot_size", lot_size)
        self._lot_size = lot_size if isinstance(lot_size, int) else float(lot_size)
        self._clip, self._noise = POSITIVE.check("clip", clip), NOT_NEGATIVE.check("noise", noise)
        self._per_tensor = bool(per_tensor)
        self._seed = None if seed is None else operator.index(seed)
        self._budget = None if budget is None else Budget(*budget)
        self._ledger = Ledger()
        self._lot: Lot | None = None  # the open one
        self._planned_steps: int | None = None
        self._awaits_tensors = False
        self._part = _Part(0, 1)
        self._has_optimizer = False

    # What ran must be what is charged, so none of these can be set.
    examples = property(operator.attrgetter("_examples"))
    lot_size = property(operator.attrgetter("_lot_size"))
    clip = property(operator.attrgetter("_clip"))
    noise = property(operator.attrgetter("_noise"))
    per_tensor = property(operator.attrgetter("_per_tensor"))

    @classmethod
    def for_budget(
        cls,
        epsilon: float,
        delta: float,
        steps: int,
        examples: int,
        lot_size: float,
        clip: float,
        per_tensor: bool = False,
        seed: int | None = None,
        releases: int = 1,
    ) -> Self:
        """Picks the least noise at which `steps` lots fit the budget, and enforces that budget.

        `releases` is the number of optimizer steps on each lot. With `per_tensor`, the noise is
        raised by sqrt(K) when the first optimizer shows how many tensors there are.
        """
        privacy = cls(examples, lot_size, clip, 0, per_tensor, seed, (epsilon, delta))
        root = math.sqrt(check_count("releases", releases))
        privacy._noise = root * accounting.noise_for_budget(epsilon, delta, steps, privacy._rate)
        privacy._planned_steps, privacy._awaits_tensors = steps, per_tensor
        assert privacy._budget is not None
        privacy._budget.plan(Counter({Release(privacy._rate, privacy._noise / root): steps}))
        return privacy

    def lots(
        self,
        dataset: Any,
        steps: int | None = None,
        batch_size: int | None = None,
        collate_fn: Collate | None = None,
    ) -> Iterator[Lot]:
        """Poisson samples of a map-style data set, until `steps` have been drawn in all.

        Each is an iterable of batches of at most `batch_size`. An empty one yields no batch, and
        must still be stepped. A lot is open until the next is asked for.
        """
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError("lots are drawn by index, so the data set needs len() and []")
        self._check_size(dataset)
        steps = check_count("steps", self._planned_steps if steps is None else steps, least=0)
        batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        return self._draw(dataset, steps, batch_size, collate_fn)

    def epsilon(self, delta: float) -> float:
        """What every step so far has cost, those before a resume included."""
        return accounting.epsilon(self._ledger.releases, delta)

    def __repr__(self) -> str:
        shown = "examples", "lot_size", "clip", "noise", "per_tensor"
        return f"Privacy({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copied optimizer trains on the same people, so it spends from the same books."""
        return self

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets the books, but neither the seed nor the open lot."""
        return vars(self) | {"_seed": None, "_lot": None, "_has_optimizer": False}

    def source(self, roster: Roster, scaler: Scaler, rank: int, ranks: int) -> PrivateSource:
        """Called by an optimizer, for the object that takes its gradients."""
        if (rank, ranks) != self._part and (self._has_optimizer or self._lot is not None):
            raise ValueError(
                "the ranks divide the examples of a gs.Privacy among them. So all of its "
                "optimizers need the same replicas, and the first must be built before a lot is "
                "drawn."
            )
        self._part, self._has_optimizer = _Part(rank, ranks), True
        return PrivateSource(roster, scaler, self)

    # For PrivateSource

    @property
    def _rate(self) -> float:
        return self._lot_size / self._examples

    def _terms(self) -> object:
        """What all ranks must have in common, for one charge to be true of all their examples."""
        ledger, lot = self._ledger, self._lot
        return (
            repr(self),
            self._budget and (self._budget.epsilon, self._budget.delta),
            ledger.to_text(),
            lot and lot._releases,
        )

    def _meet_tensors(self, count: int) -> None:
        if self._awaits_tensors and count:
            self._noise, self._awaits_tensors = self._noise * math.sqrt(count), False

    def _release(self, sums: Sequence[Tensor], tensors: int) -> None:
        """Charges a step, or raises if it does not fit. Then adds the noise to its sums."""
        self._meet_tensors(tensors)
        lot, ledger = self._lot, self._ledger
        count = tensors if self._per_tensor else 1
        releases = ledger.releases.copy()
        if lot is None:
            # In a batch of fixed size one example displaces another, which doubles its effect.
            releases[Release(1.0, self._noise / 2 / math.sqrt(count))] += 1
        else:
            # Releases from one lot share one draw, so together they are one, with less noise.
            if lot._releases:
                earlier = Release(self._rate, self._noise / math.sqrt(lot._releases))
                releases[earlier] -= 1
                ledger.outgrown.add(earlier)
            releases[Release(self._rate, self._noise / math.sqrt(lot._releases + count))] += 1
        if self._budget is not None:
            self._budget.check(+releases)
        ledger.releases, ledger.draws = +releases, ledger.draws + 1
        if lot is not None:
            lot._releases += count
        if self._noise and self._part.rank == 0:  # once, for the sum over all ranks
            stream = Stream(self._seed, "noise", ledger.draws)
            for values in sums:
                stream.add_noise(values, self._noise * self._clip)

    def _saved_ledger(self) -> str:
        """An open lot that has released nothing is drawn again after a resume."""
        unfinished = self._lot is not None and not self._lot._releases
        return replace(self._ledger, lots=self._ledger.lots - unfinished).to_text()

    def _draw(
        self, dataset: Any, steps: int, batch_size: int | None, collate: Collate | None
    ) -> Iterator[Lot]:
        while self._ledger.lots < steps:
            self._check_size(dataset)
            self._ledger.lots += 1
            stream = Stream(self._seed, "lot", self._ledger.lots)
            indices = stream.sample(self._examples, float(self._lot_size))
            rank, ranks = self._part
            indices = [index for index in indices if index % ranks == rank]
            if self._lot is not None:
                self._lot._superseded = True
            self._lot = Lot(dataset, indices, batch_size, collate)
            yield (lot := self._lot)
            if self._ledger.draws and not (lot._size or lot._releases):
                self._lot = None
                raise RuntimeError(
                    "an empty lot was passed over with no step, which shows that it was empty. "
                    "Call opt.step() once for each lot, after the loop over its batches."
                )
        self._lot = None

    def _check_size(self, dataset: Any) -> None:
        if len(dataset) != self._examples:
            raise ValueError(
                f"the data set has {len(dataset)} examples, but Privacy was told "
                f"examples={self._examples}, so the sampling rate would be wrong"
            )
