"""Checks the parts of a saved state against an optimizer, and copies them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradstep.aliases import Group
from gradstep.kernels.element import new_like
from gradstep.optim.checkpoint.format import FIELDS, FORMAT, KEY, NOT_SETTINGS, Parts, list_keys
from gradstep.optim.hyperparameters import GroupReader
from gradstep.ranges import CLIP_NORM, FRACTION, NOT_NEGATIVE, POSITIVE
from gradstep.step.parameters import plain_name
from gradstep.step.progress import Progress
from gradstep.step.sharding import Sharding
from gradstep.step.specs import GRADIENT, specs_by_name
from gradstep.step.state import Entry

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
    # A key of another kind is the user's own.
    if strays := {key for key in entries.keys() - set(keys) if type(key) in set(map(type, keys))}:
        raise ValueError(f"the state has entries for parameters in no group: {strays}")
    return entries, groups


def read_run(groups: Sequence[Group]) -> dict[str, Any] | None:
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
    Progress.check_saved(run)
    for key, allowed in ("clip_norm", CLIP_NORM), ("average", FRACTION):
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
    parts: Parts, saved_groups: Sequence[Group]
) -> list[tuple[GroupReader, Group, Sequence[int]]]:
    """Each live group, its saved group, and where each of its parameters stands in that."""
    readers, parameters = parts.hyper.readers, parts.parameters
    if len(readers) != len(saved_groups):
        raise ValueError(
            f"the state has {len(saved_groups)} parameter groups, and the optimizer {len(readers)}"
        )
    ours = [parameters.given_names(reader.group) for reader in readers]
    theirs = [_saved_names(group) for group in saved_groups]
    ours, theirs = _without_prefix(ours, theirs), _without_prefix(theirs, ours)
    by_names = {frozenset(names): i for i, names in enumerate(theirs) if names}
    pairs = []
    for i, (reader, names) in enumerate(zip(readers, ours, strict=True)):
        j = by_names.get(frozenset(names or ()), i)
        saved_names, count = theirs[j], len(saved_groups[j]["params"])
        order: Sequence[int] = range(count)
        if names and saved_names:
            if not (differing := set(names) ^ set(saved_names)):
                positions = {name: position for position, name in enumerate(saved_names)}
                order = [positions[name] for name in names]
            elif not parameters.has_inferred_names:
                name = min(differing)
                side = "missing from the state" if name in names else "not in the optimizer"
                raise ValueError(f"the state is of other parameters: {name} is {side} (group {i})")
        if count != (live := len(reader.group["params"])):
            raise ValueError(f"group {i} has {count} parameters in the state, and {live} here")
        pairs.append((reader, saved_groups[j], order))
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


Names = list[list[str] | None]  # by group


def _without_prefix(groups: Names, others: Names) -> Names:
    """A wrapper around the model, such as DDP, puts its own name before all the others."""
    names, wanted = ({name for each in side for name in each or ()} for side in (groups, others))
    if names and wanted:
        prefix = min(names).removesuffix(min(wanted))
        if prefix.endswith(".") and names == {prefix + name for name in wanted}:
            return [each and [name.removeprefix(prefix) for name in each] for each in groups]
    return groups


def read_settings(parts: Parts, reader: GroupReader, saved: Group, ours: bool) -> Group:
    group, algorithm = reader.group, reader.algorithm
    if ours and saved[KEY]["rule"] != algorithm.name:
        raise ValueError(
            f"the state was saved by {saved[KEY]['rule']}, another rule than {algorithm.name}"
        )
    settings = {key: copy.deepcopy(v) for key, v in saved.items() if key not in NOT_SETTINGS}
    wanted = {key for key, value in algorithm.defaults.items() if not callable(value)} | {"lr"}
    missing = wanted - settings.keys() - (set() if ours else _ABSENT_IN_OLDER_TORCH)
    if missing:
        raise ValueError(f"the state has no {min(missing)!r}: it is partial, or of another rule")
    decoupled = group.get("decoupled_weight_decay")
    if not ours and settings.get("decoupled_weight_decay", decoupled) != decoupled:
        raise ValueError("the state is of another rule: its decoupled_weight_decay differs")
    is_constant = reader.schedule is None and not callable(group["lr"])
    if ours and "lr" in saved[KEY]["functions"] and is_constant:
        del settings["lr"]  # one value of a schedule is no rate to keep for ever
    settings = {key: group[key] for key in algorithm.defaults} | settings
    parts.hyper.check(settings, algorithm, parts.initial_state)
    return settings


def from_torch(
    entry: Mapping[str, Any], name: str, needed: Mapping[str, float], states: Sequence[str]
) -> Entry:
    found = {key: value for key, value in entry.items() if value is not None}
    if foreign := found.keys() - {"step", *states}:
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


def read_entry(
    entry: Mapping[str, Any],
    parameter: Tensor,
    name: str,
    states: tuple[str, ...],
    sharding: Sharding,
    ours: bool,
) -> Entry:
    """Copies, on the parameter's device. They are never cast to its half precision."""
    specs, result = specs_by_name(states) | {GRADIENT.name: GRADIENT}, Entry()
    for key, value in entry.items():
        if key == "step":
            count = NOT_NEGATIVE.check(f"the saved step of {name}", value)
            result[key] = torch.tensor(count, dtype=torch.float64)
        elif (spec := specs.get(key)) is None:
            result[key] = copy.deepcopy(value)  # the user's own
        else:
            value = spec.check_saved(value, parameter, name, may_be_half=not ours)
            if spec is GRADIENT:
                result[key] = new_like(parameter).copy_(value)
            elif spec.applies_to(parameter):
                weight = sharding.local(parameter, parameter)
                result[key] = spec.conform(sharding.local(parameter, value), weight, name)
    return result
