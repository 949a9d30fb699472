"""Whether options combine. Each says what it needs, or cannot give, and none names another."""

from collections.abc import Iterable, Mapping

from gradstep.compat.heap import among_living
from gradstep.optim.hyperparameters import Algorithm
from gradstep.step.parameters import Parameters
from gradstep.step.players import Registry
from gradstep.step.strategy import Capability, Strategy

_strategies = Registry[Strategy]()


def require(need: Capability, *lacks: Mapping[Capability, str], rule: str = "") -> None:
    """`lacks` has, for each option, what it cannot give and why."""
    for cannot in lacks:
        if need in cannot:
            error = RuntimeError if need is Capability.SAVED_GRADIENTS else ValueError
            raise error(f"{need.value.format(rule=rule)} cannot {cannot[need]}")


def check_rules(algorithms: Iterable[Algorithm], *lacks: Mapping[Capability, str]) -> None:
    for algorithm in algorithms:
        if algorithm.rule.reads_spread:
            require(Capability.REPLICA_GRADIENTS, *lacks, rule=algorithm.name)


def check_overlap(parameters: Parameters, strategy: Strategy) -> None:
    """Two sets of replicas would each keep a copy of a shared weight, and undo each other."""
    if (name := among_living(lambda: _first_shared(parameters, strategy))) is not None:
        raise ValueError(
            f"{name} also belongs to another optimizer. Optimizers whose parameters overlap need "
            "one and the same replicas object, without shard=True. If the other optimizer is no "
            "longer used, delete it first."
        )


def register(strategy: Strategy) -> None:
    _strategies.add(strategy)


def _first_shared(parameters: Parameters, ours: Strategy) -> str | None:
    for other in _strategies.others(ours):
        if other.replicas is not ours.replicas or ours.sharding.is_sharded:
            theirs = other.engine.parameters.ids
            for name, parameter in zip(parameters.names, parameters.tensors, strict=True):
                if id(parameter) in theirs:
                    return name
    return None
