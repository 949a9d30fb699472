"""Checks the parts of a saved state against an optimizer, and copies them."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradstep.aliases import Group
from gradstep.compat import dtensor
from gradstep.kernels.element import HALF, new_like
from gradstep.optim.checkpoint.format import COUNTS, FIELDS, FORMAT, KEY, NOT_SETTINGS, list_keys
from gradstep.optim.selection import plain_name
from gradstep.ranges import CLIP_NORM, FRACTION, NOT_NEGATIVE, POSITIVE
from gradstep.step.state import Entry

if TYPE_CHECKING:
    from gradstep.optim.optimizer import Optimizer

_ABSENT_IN_OLDER_TORCH = {"maximize", "decoupled_weight_decay"}


def check_outline(saved: Any) -> tuple[Mapping[Any, Any], Sequence[Group]]:
    if not isinstance(saved, Mapping):
        raise TypeError(f"an optimizer's state is a dict, not a {type(saved).__name__}")
    if missing := {"state", "param_groups"} - saved.keys():
        raise ValueError(f"this is not a whole optimizer state: {min(missing)!r} is missing")
    entries, groups = saved["state"], saved["param_groups"]
    if not (
        isinstance(entries, Mapping)
        and isinstance(groups, list | tuple)
        and all(
            isinstance(g, Mapping) and isinstance(g.get("params"), list | tuple) for g in groups
        )
        and all(isinstance(key, int | str) for group in groups for key in group["params"])
    ):
        raise ValueError("the state is damaged: 'state' or a group's 'params' has the wrong form")
    keys = [key for group in groups for key in group["params"]]
    if len(set(keys)) < len(keys):
        raise ValueError("the state is damaged: its groups list a parameter twice")
    if strays := entries.keys() - set(keys):
        raise ValueError(f"the state has entries for parameters in no group: {strays}")
    return entries, groups


def read_run(groups: Sequence[Group], optimizer: Optimizer) -> dict[str, Any] | None:
    """Our own entries, checked, or None for a state that torch wrote."""
    if all(KEY not in group and "foreach" in group for group in groups):
        return None
    for group in groups:
        run = group.get(KEY)
        if not isinstance(run, Mapping):
            raise ValueError(f"the state is incomplete: a group's {KEY!r} entry is missing")
        version = run.get("format_version")
        if isinstance(version, int) and version > FORMAT:
            raise ValueError(
                f"the state has format version {version}, which is newer than this gradstep "
                f"({FORMAT}): upgrade gradstep"
            )
        if missing := FIELDS - run.keys():
            raise ValueError(f"the state is incomplete: {min(missing)!r} is missing")
        if version != FORMAT:
            raise ValueError(f"the state is damaged: its format version is {version!r}")
        if not isinstance(run["functions"], list):
            raise ValueError(f"the state is damaged: functions is {run['functions']!r}")
        if not isinstance(run["entries"], list) or len(run["entries"]) != len(group["params"]):
            raise ValueError("the state is damaged: a group's 'params' and 'entries' disagree")
    run = dict(groups[0][KEY])
    if run["rule"] != (rule := type(optimizer).rule_name()):
        raise ValueError(f"the state was saved by {run['rule']}, another rule than {rule}")
    for key in COUNTS:
        if type(run[key]) is not int or run[key] < 0:
            raise ValueError(f"the state is damaged: {key} is {run[key]!r}")
    for key, allowed in ("loss_scale", POSITIVE), ("clip_norm", CLIP_NORM), ("average", FRACTION):
        if run[key] is not None:
            allowed.check(f"the saved {key}", run[key])
    match run["kept"]:
        case None:
            pass
        case (float(unit), float(examples) | int(examples), float() | None):
            POSITIVE.check("the unit of the kept gradients", unit)
            NOT_NEGATIVE.check("the weight of the kept gradients", examples)
        case other:
            raise ValueError(f"the state is damaged: kept is {other!r}")
    return run


def pair_groups(
    optimizer: Optimizer, saved_groups: Sequence[Group]
) -> list[tuple[Group, Group, Sequence[int]]]:
    """Each live group, its saved group, and where each of its parameters stands in that."""
    groups = optimizer.param_groups
    if len(groups) != len(saved_groups):
        raise ValueError(
            f"the state has {len(saved_groups)} parameter groups, and the optimizer {len(groups)}"
        )
    ours = _comparable([optimizer._roster.given_names(group) for group in groups])
    theirs = _comparable([_saved_names(group) for group in saved_groups])
    by_names = {frozenset(names): i for i, names in enumerate(theirs) if names}
    pairs = []
    for i, (group, names) in enumerate(zip(groups, ours, strict=True)):
        j = by_names.get(frozenset(names or ()), i)
        saved_names, count = theirs[j], len(saved_groups[j]["params"])
        order: Sequence[int] = range(count)
        if names and saved_names:
            if differing := set(names) ^ set(saved_names):
                name = min(differing)
                side = "missing from the state" if name in names else "not in the optimizer"
                raise ValueError(f"the state is of other parameters: {name} is {side} (group {i})")
            positions = {name: position for position, name in enumerate(saved_names)}
            order = [positions[name] for name in names]
        if count != len(group["params"]):
            raise ValueError(
                f"group {i} has {count} parameters in the state, and {len(group['params'])} here"
            )
        pairs.append((group, saved_groups[j], order))
    return pairs


def _saved_names(group: Group) -> list[str] | None:
    # Keyed by name, the parameters come in the live order, which `param_names` may not have.
    if any(isinstance(key, str) for key in group["params"]):
        return None
    names = group.get("param_names")
    if names is None:
        return None
    if not all(isinstance(name, str) for name in names) or len(names) != len(group["params"]):
        raise ValueError("the state is damaged: a group's 'params' and 'param_names' disagree")
    return list(map(plain_name, names))


def _comparable(groups: list[list[str] | None]) -> list[list[str] | None]:
    """Names without the prefix that DistributedDataParallel gives to all of them."""
    if not all(name.startswith("module.") for names in groups for name in names or ()):
        return groups
    return [names and [name.removeprefix("module.") for name in names] for names in groups]


def read_settings(saved: Group, group: Group, optimizer: Optimizer, ours: bool) -> Group:
    settings = {key: copy.deepcopy(v) for key, v in saved.items() if key not in NOT_SETTINGS}
    wanted = {key for key, value in optimizer.defaults.items() if not callable(value)} | {"lr"}
    missing = wanted - settings.keys() - (set() if ours else _ABSENT_IN_OLDER_TORCH)
    if missing:
        raise ValueError(f"the state has no {min(missing)!r}: it is partial, or of another rule")
    decoupled = group.get("decoupled_weight_decay")
    if not ours and settings.get("decoupled_weight_decay", decoupled) != decoupled:
        raise ValueError("the state is of another rule: its decoupled_weight_decay differs")
    if ours and "lr" in saved[KEY]["functions"] and optimizer._settings.is_constant_rate(group):
        del settings["lr"]  # one value of a schedule is no rate to keep for ever
    settings = {key: group[key] for key in optimizer.defaults} | settings
    optimizer._settings.check(settings, optimizer.initial_state)
    return settings


def from_torch(
    entry: Mapping[str, Any], name: str, needed: Mapping[str, float], optimizer: Optimizer
) -> Entry:
    found = {key: value for key, value in entry.items() if value is not None}
    if foreign := found.keys() - {"step", *optimizer._rule.states}:
        raise ValueError(f"the state is of another rule: {name} has {min(foreign)!r}")
    if found.keys() == {"momentum_buffer"}:
        found["step"] = 1  # torch's SGD does not count
    if found and (missing := {"step", *needed} - found.keys()):
        raise ValueError(f"the state is incomplete: the {min(missing)} of {name} is missing")
    return found


def check_whole(entry: Mapping[str, Any], listing: Any, name: str) -> None:
    if missing := set(str(listing).split()) - entry.keys():
        raise ValueError(f"the state is incomplete: the {min(missing)} of {name} is missing")
    if list_keys(entry) != listing:
        raise ValueError(f"the state is damaged: {name} should have only {listing!r}")


@torch.no_grad()
def read_entry(
    entry: Mapping[str, Any], parameter: Tensor, name: str, optimizer: Optimizer, ours: bool
) -> Entry:
    """Copies, on the parameter's device. They are never cast to its half precision."""
    result: Entry = {}
    for key, value in entry.items():
        label = f"the saved {key} of {name}"
        if key == "step":
            result[key] = torch.tensor(NOT_NEGATIVE.check(label, value), dtype=torch.float64)
        elif key not in ("master", "average", "gradient", *optimizer._rule.states):
            result[key] = copy.deepcopy(value)  # the user's own
        elif not isinstance(value, Tensor) or not value.is_floating_point():
            raise ValueError(f"{label} is damaged: it is no floating-point tensor")
        elif value.shape != parameter.shape:
            raise ValueError(f"{label} has shape {(*value.shape,)}, not {(*parameter.shape,)}")
        elif ours and value.dtype in HALF:
            raise ValueError(f"{label} was cast to the dtype {value.dtype}, and lost its digits")
        elif key != "gradient" and _holds_nan(dtensor.local(value).to_dense()):
            raise ValueError(f"{label} is damaged: it holds a NaN")
        elif key == "gradient":
            result[key] = new_like(parameter).copy_(value.to_dense())
        elif key != "master" or parameter.dtype in HALF:
            held = optimizer._replica.held
            result[key] = new_like(held(parameter, parameter)).copy_(
                held(parameter, value.to_dense())
            )
    return result


def _holds_nan(tensor: Tensor) -> bool:
    """The sum is much the quicker test, but infinities of both signs fail it too."""
    return math.isnan(tensor.sum()) and bool(tensor.isnan().any())
