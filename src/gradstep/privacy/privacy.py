"""`gs.Privacy`: the settings of DP-SGD, its lots, and what has been spent."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from torch.utils.data import IterableDataset

from gradstep.extras import require
from gradstep.keywords import suggests_keywords
from gradstep.privacy import accounting
from gradstep.privacy.accounting import Release
from gradstep.privacy.ledger import Budget
from gradstep.privacy.loader import Loader
from gradstep.privacy.lots import Collate, Fetcher, Lot, Sample
from gradstep.privacy.mechanism import Mechanism
from gradstep.privacy.sampling import Sampler
from gradstep.privacy.source import PrivateSource
from gradstep.ranges import check_count
from gradstep.step.engine import Engine
from gradstep.step.source import Place
from gradstep.step.strategy import Capability


@suggests_keywords
class Privacy:
    """Makes an optimizer's gradient (sum of clipped example gradients + noise) / lot_size.

    Args:
        examples: The size of the data set, which is taken to be public.
        lot_size: The expected size of a lot, which is a Poisson-sampled logical batch.
        clip: The bound on the norm of one example's gradient. It can be set between steps.
        noise: The noise multiplier, in units of `clip`. It can be set between steps. 0 is for
            tests, and protects nothing.
        per_tensor: Clips each of the K tensors alone, which is charged as noise / sqrt(K).
        seed: Makes a run repeat. It is as secret as the data, and serves one run only. A seed
            below 2**64 is for tests, and protects nothing.
        budget: An (epsilon, delta) that no step may pass.

    Example:
        >>> import torch
        >>> import gradstep as gs
        >>> model, dataset = torch.nn.Linear(4, 1), torch.randn(64, 4)
        >>> privacy = gs.Privacy(examples=64, lot_size=16, clip=1.0, noise=4.0)
        >>> opt = gs.SGD(model, lr=0.1, privacy=privacy)
        >>> for lot in privacy.loader(dataset):
        ...     report = opt.minimize(lambda x: model(x).square().sum(1), lot=lot)
        >>> privacy.epsilon(delta=1e-5) < 1
        True
    """

    cannot = {
        Capability.DYNAMIC_SCALE: "be private, since it depends on the data: give a fixed one",
        Capability.REPLICA_GRADIENTS: "be private: those gradients have had no noise",
    }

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
        limit = None if budget is None else Budget(*budget)
        self._mechanism = Mechanism(examples, lot_size, clip, noise, per_tensor, seed, limit)
        self._sampler = Sampler(self._mechanism)
        self._planned_steps: int | None = None

    @classmethod
    @suggests_keywords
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
        mechanism, root = privacy._mechanism, math.sqrt(check_count("releases", releases))
        mechanism.noise = root * accounting.noise_for_budget(epsilon, delta, steps, mechanism.rate)
        privacy._planned_steps, mechanism.awaits_tensors = steps, per_tensor
        assert mechanism.budget is not None
        mechanism.budget.plan(Counter({Release(mechanism.rate, mechanism.noise / root): steps}))
        return privacy

    examples = property(lambda self: self._mechanism.examples)
    lot_size = property(lambda self: self._mechanism.lot_size)
    per_tensor = property(lambda self: self._mechanism.per_tensor)

    @property
    def budget(self) -> tuple[float, float] | None:
        """The (epsilon, delta) that no step may pass, if there is one."""
        budget = self._mechanism.budget
        return None if budget is None else (budget.epsilon, budget.delta)

    @property
    def is_spent(self) -> bool:
        """Whether a step on one more lot would pass the budget, and so raise."""
        return self._mechanism.is_spent()

    @property
    def clip(self) -> float:
        """The bound on the norm of one example's gradient. It can be set between steps."""
        return self._mechanism.clip

    @clip.setter
    def clip(self, value: float) -> None:
        self._mechanism.change("clip", value)

    @property
    def noise(self) -> float:
        """The noise multiplier. It can be set between steps."""
        return self._mechanism.noise

    @noise.setter
    def noise(self, value: float) -> None:
        self._mechanism.change("noise", value)

    @suggests_keywords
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
        fetcher, batch_size = self._check_data(dataset, collate_fn, batch_size)
        steps = check_count("steps", self._planned_steps if steps is None else steps, least=0)
        sampler, ledger = self._sampler, self._mechanism.ledger
        sampler.take_back_interrupted()
        if sampler.has_drawn and 0 < steps <= ledger.lots:
            raise RuntimeError(
                f"steps={steps} counts the lots of the whole run, and {ledger.lots} have been "
                "drawn, so this loop would be empty. For a loop over epochs, use privacy.loader."
            )

        def samples() -> Iterator[Sample]:
            while ledger.lots < steps:
                yield sampler.draw(fetcher, batch_size, ledger.lots + 1)

        return sampler.open_in_turn(samples())

    @suggests_keywords
    def loader(
        self,
        dataset: Any,
        batch_size: int | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> Loader:
        """A sized iterable, of which each pass gives an epoch: ceil(examples / lot_size) lots.

        `num_workers` processes read and collate batches ahead of time, as in a `DataLoader`.
        """
        fetcher, batch_size = self._check_data(dataset, collate_fn, batch_size)
        workers = check_count("num_workers", num_workers, least=0)
        return Loader(self._sampler, fetcher, batch_size, workers)

    def epsilon(self, delta: float) -> float:
        """What every step so far has cost, those before a resume included."""
        return accounting.epsilon(self._mechanism.ledger.releases, delta)

    def source(self, engine: Engine, place: Place) -> PrivateSource:
        """Called by an optimizer, for the object that takes its gradients."""
        self._sampler.assign_rank(place)
        return PrivateSource(engine, self, self._sampler)

    def __repr__(self) -> str:
        shown = "examples", "lot_size", "clip", "noise", "per_tensor"
        return f"Privacy({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copied optimizer trains on the same people, so it spends from the same ledger."""
        return self

    def __copy__(self) -> Self:
        return self

    def _check_data(
        self, dataset: Any, collate_fn: Collate | None, batch_size: int | None
    ) -> tuple[Fetcher, int | None]:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError("lots are drawn by index, so the data set needs len() and []")
        self._sampler.check_size(dataset)
        batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        return Fetcher(dataset, collate_fn), batch_size
