"""The second seam: how the replicas of a model come to take one and the same step."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol, runtime_checkable

from gradstep.step.accumulator import Accumulator
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import GroupSpec, Hyperparameters
from gradstep.step.sharding import Sharding
from gradstep.step.source import GradientSource, Place
from gradstep.step.state import Entries


class Capability(Enum):
    """What one option may need of another. `optim.combinations` matches them up."""

    PRIVACY = "a private optimizer"
    REPLICA_GRADIENTS = "{rule} reads spread, which comes from each replica's own gradient, so it"
    DYNAMIC_SCALE = "a dynamic loss scale"
    LATE_GROUPS = "add_param_group"
    SAVED_GRADIENTS = "between backward and step, an optimizer"


class NamedRule(NamedTuple):
    """That of one parameter group."""

    name: str
    spec: GroupSpec


class Strategy:
    """An optimizer that trains alone. Each kind of replicas overrides what it does otherwise."""

    replicas: Any = None  # the object that the user passed
    cannot: Mapping[Capability, str] = {}  # each with the rest of its error message
    place = Place()
    steps_together = False  # whether other processes wait for each of its steps
    overlaps = False  # whether it has an `overlap`, which is an `Overlap`
    overlap: Any

    def __init__(self) -> None:
        self.sharding = Sharding()

    def setup(self, engine: Engine, rules: Sequence[NamedRule]) -> None:
        """Called once the constructor's groups have joined, and after each later one."""
        self.engine, self.rules = engine, rules

    def source(self) -> GradientSource:
        return Accumulator(self.engine)

    def reduce(self, gradients: Gradients | None, hyper: Hyperparameters) -> Gradients | None:
        """From this replica's gradients to those of all replicas, for this process to apply."""
        return gradients if gradients is None or gradients.withheld is None else gradients.release()

    def sync(self) -> None:
        """After the update, brings the new weights to every replica."""

    def abort(self, error: BaseException) -> None:
        """This replica has failed, at any point of a step that the others may be in."""

    def full_state(self, keys: Collection[str] | None, is_idle: bool) -> Entries:
        """The state of whole parameters, wherever it is held. Without `keys`, all of it.

        `is_idle` says that no gradient waits for a step, so that the weights may be refreshed.
        """
        return self.engine.state.entries

    def after_load(self) -> bool:
        """Says whether gradients in the checkpoint are this replica's, since they count once."""
        return True


@runtime_checkable
class ReplicasOption(Protocol):
    """What `replicas=` takes."""

    def strategy(self) -> Strategy: ...
