"""An optimizer's place among replicas: all that the step knows of them."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from torch import Tensor

from gradstep.step.accumulator import Overlap, Source

if TYPE_CHECKING:
    from collections.abc import Callable

    from gradstep.optim.hyperparameters import Hyperparameters
    from gradstep.optim.optimizer import Optimizer
    from gradstep.step.gradients import Gradients
    from gradstep.step.parameters import Parameters
    from gradstep.step.state import Entries


@runtime_checkable
class Replicas(Protocol):
    """What `replicas=` takes."""

    def replica(self, optimizer: Optimizer) -> Strategy: ...


class Strategy:
    """An optimizer that trains alone. Each kind of replicas overrides what it does otherwise."""

    replicas: Any = None  # the object that the user passed
    count = 1  # of the replicas whose gradients make one update
    rank = 0
    sharded = False  # whether `held` gives parts
    overlap: Overlap | None = None  # sends gradients off during a step's last backward pass
    join_statistics: Callable[[Tensor], Tensor] | None = None  # of parts, into those of wholes

    def source(self, roster: Parameters, must_scale: bool) -> Source:
        return Source(roster, must_scale)

    def check_private(self) -> None:
        """Raises if these replicas cannot keep the guarantee."""

    def admit(self) -> None:
        """Called once the constructor's groups have joined, and after each later one."""

    def from_first_rank(self, number: int) -> int:
        return number

    def reduce(self, source: Source, reading: Hyperparameters) -> Gradients | None:
        """The gradients of all replicas, for this process to apply."""
        return source.take()

    def publish(self) -> None:
        """After pass 2, brings the new weights to every replica."""

    def abandon(self, error: BaseException) -> None:
        """This replica will not take the step that the others are in."""

    def held(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        """The part of `tensor`, which is shaped like `parameter`, that this process updates."""
        return tensor

    def whole(self, entries: Entries, keys: Collection[str] | None = None) -> Entries:
        """The state of whole parameters, wherever it is held. Without `keys`, it is for a save."""
        return entries

    def loaded(self) -> None:
        """Called after a checkpoint was loaded."""
