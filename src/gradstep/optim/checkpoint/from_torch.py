"""States that `torch.optim` wrote, in any of its versions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradstep.aliases import Group
from gradstep.optim.checkpoint.format import KEY
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.specs import AVERAGE, GRADIENT, MASTER
from gradstep.step.state import Entry

# Settings that torch gained over time. A run that was saved without one had it off.
_LATER_SETTINGS = {"momentum": 0} | dict.fromkeys(
    ("maximize", "nesterov", "amsgrad", "centered", "stacked", "cautious"), False
)
# An old AdamW looks like an old Adam, and a start matters only before the first step.
_LEFT_TO_THE_OPTIMIZER = ("decoupled_weight_decay", "initial_accumulator_value")

# What torch's rules and our engine store. Any other key of an entry is the user's own.
_RESERVED = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product", "momentum_buffer"}
_RESERVED |= {"square_avg", "grad_avg", "acc_delta", "sum", "row_var", "col_var", "variance"}
_RESERVED |= {"ax", "prev", MASTER.name, AVERAGE.name, GRADIENT.name}


def is_torchs(entries: Mapping[Any, Any], groups: Sequence[Group]) -> bool:
    """Ours, should it lose `KEY`, counts in float64, which torch never did before `foreach`."""
    if any(KEY in group for group in groups):
        return False
    steps = (entry.get("step") for entry in entries.values() if isinstance(entry, Mapping))
    return all("foreach" in group for group in groups) or not any(
        isinstance(step, Tensor) and step.dtype is torch.float64 for step in steps
    )


def complete_settings(saved: Group, group: Group) -> Group:
    """The saved group, with what its version of torch did not have yet."""
    decoupled = group.get("decoupled_weight_decay")
    if saved.get("decoupled_weight_decay", decoupled) != decoupled:
        raise ValueError("the state is of another rule: its decoupled_weight_decay differs")
    # RAdam's entries are Adam's, and only its settings tell it apart.
    if "amsgrad" in group and "foreach" in saved and not {"amsgrad", "fused"} & saved.keys():
        raise ValueError("the state is of another rule: it has no 'amsgrad'")
    later = {key: value for key, value in _LATER_SETTINGS.items() if key in group}
    return later | {key: group[key] for key in _LEFT_TO_THE_OPTIMIZER if key in group} | dict(saved)


def complete_entry(
    entry: Mapping[str, Any], name: str, group: GroupSpec, parameter: Tensor
) -> Entry:
    shaped = group.shaped(parameter) if entry and group.trace().calls else {}
    states, needed = [*group.rule.arguments, *shaped], [*(x.name for x in group.state), *shaped]
    found = {key: value for key, value in entry.items() if value is not None}
    if foreign := (found.keys() & _RESERVED) - set(states):
        raise ValueError(f"the state is of another rule: {name} has {min(foreign)!r}")
    stored = found.keys() & {"step", *states}
    if stored == {"momentum_buffer"}:
        found["step"] = 1  # torch's SGD and Muon do not count
    if stored and (missing := {"step", *needed} - found.keys()):
        raise ValueError(
            f"the state is incomplete, or of another rule: the {min(missing)} of {name} is missing"
        )
    return found
