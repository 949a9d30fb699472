"""The first seam: where a step's gradients come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients

# Runs a step's last backward pass, and sends gradients off meanwhile. It takes that pass, what was
# accumulated before it, and the term that the pass is to fill.
Overlap = Callable[[Callable[[], Any], Gradients | None, Gradients], None]


@dataclass(slots=True)
class Backward:
    """One call of `opt.backward`, or the first half of `opt.minimize`."""

    loss: Any  # with a `lot`, a function of a batch
    weight: Any = None
    counts: bool | None = None
    retain_graph: bool = False
    lot: Any = None
    is_last: bool = False  # whether the step follows before any of the user's code
    overlap: Overlap | None = None
    # The later players' passes. They run before this one's result is added, so that a bad loss of
    # any player leaves none with a gradient.
    then: Callable[[], None] | None = None


class SourceState(NamedTuple):
    accumulated: Gradients | None = None
    ledger: str | None = None  # of privacy


class GradientSource(ABC):
    @abstractmethod
    def accumulate(self, call: Backward) -> None:
        """If it raises, nothing has been added."""

    @abstractmethod
    def finalize(self) -> Gradients | None:
        """What a step is to apply. It stays here until it is consumed."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def state_dict(self) -> SourceState: ...

    @abstractmethod
    def load_state_dict(self, saved: SourceState) -> None:
        """If it raises, nothing has changed."""

    @property
    @abstractmethod
    def is_empty(self) -> bool: ...


class Place(NamedTuple):
    """This process among the ranks."""

    rank: int = 0
    ranks: int = 1
    token: int = 0  # a random number that all ranks share


@runtime_checkable
class PrivacyOption(Protocol):
    """What `privacy=` takes."""

    cannot: Any  # as a strategy's

    def source(self, engine: Engine, place: Place) -> GradientSource: ...
