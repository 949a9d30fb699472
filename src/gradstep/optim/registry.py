"""The optimizer classes by name, and what each gives to a group that asks for its rule."""

import inspect
from typing import Any

import torch

from gradstep.aliases import Group
from gradstep.kernels.element import trace_of
from gradstep.kernels.rule import Rule
from gradstep.optim.hyperparameters import Algorithm, Evaluation, InitialState

_built_in: dict[str, Any] = {}  # by name in lower case


def register(kind: type) -> None:
    if kind.__module__.startswith("gradstep."):
        _built_in[kind.__name__.lower()] = kind


def class_named(name: str) -> Any:
    if (kind := _built_in.get(str(name).lower())) is None:
        names = ", ".join(sorted(kind.__name__ for kind in _built_in.values()))
        raise ValueError(f"there is no optimizer called {name!r}. The names are {names}.")
    return kind


def evaluation_weights_of(name: str) -> Evaluation | None:
    return getattr(_built_in.get(name.lower()), "evaluation_weights", None)


def algorithm_of(kind: Any, defaults: Group, initial_state: InitialState | None) -> Algorithm:
    trace_of.cache_clear()  # a notebook may have changed what a rule calls
    rule = Rule.read(kind.rule, defaults)
    traits = kind.is_sparse, kind.evaluation_weights, kind.wide_state
    return Algorithm(kind.rule_name(), rule, defaults, kind.ranges, initial_state, *traits)


def algorithm_for(group: Group, known: dict[str, Algorithm], base: type) -> Algorithm:
    """For a group's "rule", which is a subclass of `base` or its name."""
    kind = group["rule"]
    if isinstance(kind, str):
        if named := [each for name, each in known.items() if name.lower() == kind.lower()]:
            return named[0]
        kind = class_named(kind)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise TypeError(f"a group's rule is a gradstep optimizer class or its name, not {kind!r}")
    return _sampled(kind, group, known)


def _sampled(kind: Any, group: Group, known: dict[str, Algorithm]) -> Algorithm:
    if (name := kind.rule_name()) in known and known[name].rule.function is kind.rule:
        return known[name]
    if name in known:
        raise ValueError(f"two different rules of this optimizer are both called {name}")
    # Only its constructor knows a class's defaults, so we build one on a tensor of no use.
    settings = {key: value for key, value in group.items() if key not in ("params", "rule")}
    takes_defaults = "defaults" in inspect.signature(kind).parameters
    sample = kind([torch.zeros(1, device="cpu")], *[settings] * takes_defaults)
    if "rule" in sample.param_groups[0]:
        raise ValueError(
            f"{name} gives each group a rule, and cannot be one: name one of its parts"
        )
    return algorithm_of(kind, sample.defaults, sample.initial_state)
