"""The format of `state_dict`, and loading that either succeeds or changes nothing.

The shape is torch's, `{"state", "param_groups"}`. What is ours stands inside each group, under
`KEY`, because `torch.distributed.checkpoint` drops other keys at the top.
"""

from __future__ import annotations

import copy
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gradstep import sharded, state
from gradstep.aliases import Group
from gradstep.gradients import Gradients
from gradstep.kernels.element import HALF
from gradstep.ranges import CLIP_NORM, FRACTION, NOT_NEGATIVE, POSITIVE
from gradstep.report import Report
from gradstep.selection import plain_name
from gradstep.state import Entry

if TYPE_CHECKING:
    from gradstep.optimizer import Optimizer

KEY = "gradstep"
FORMAT = 1

_COUNTS = ("updates", "skips", "skips_in_a_row", "good_steps", "bad_steps")
_FIELDS = {"format_version", "rule", "entries", "clip_norm", "average", "loss_scale", "kept"}
_FIELDS |= {"functions", "privacy", *_COUNTS}
_NOT_SETTINGS = {"params", "param_names", KEY, "foreach", "fused", "capturable", "differentiable"}
_ABSENT_IN_OLDER_TORCH = {"maximize", "decoupled_weight_decay"}


def save(optimizer: Optimizer) -> dict[str, Any]:
    roster, progress, scaler = optimizer._roster, optimizer._progress, optimizer._scaler
    entries = [dict(optimizer.state.get(parameter, {})) for parameter in roster.parameters]
    for entry in entries:
        if isinstance(entry.get("step"), Tensor):
            entry["step"] = entry["step"].clone()  # a view of all counts
    if (kept := optimizer._source.kept) is not None:
        kept.align(roster.parameters)
        for entry, gradient in zip(entries, kept.copies(), strict=True):
            if gradient is not None:
                entry["gradient"] = gradient
    run = {
        "format_version": FORMAT,
        "rule": type(optimizer).rule_name(),
        "updates": progress.updates,
        "skips": progress.skips,
        "skips_in_a_row": progress.skips_in_a_row,
        "loss_scale": scaler.policy and scaler.scale,
        "good_steps": scaler.good_steps,
        "bad_steps": scaler.bad_steps,
        "clip_norm": _number(optimizer.clip_norm),
        "average": _number(optimizer.average),
        "privacy": optimizer._source.save(),
        "kept": kept and (kept.unit, kept.examples, kept.loss_scale),
    }
    groups, start = [], 0
    for hyperparameters in optimizer._settings.follow(optimizer.param_groups):
        hyperparameters.adopt_schedule()
        group = hyperparameters.group
        indices = range(start, start := start + len(group["params"]))
        saved = {
            key: _plain(value)
            for key, value in group.items()
            if key not in _NOT_SETTINGS and not callable(value)
        }
        saved["params"] = list(indices)
        if names := roster.given_names(group):
            saved["param_names"] = names
        # What each parameter had, so that a loss shows.
        saved[KEY] = run | {"entries": [_listing(entries[i]) for i in indices]}
        functions = {"lr": hyperparameters.schedule, "average": optimizer.average}
        saved[KEY]["functions"] = [name for name, value in functions.items() if callable(value)]
        groups.append(saved)
    return {"state": {i: entry for i, entry in enumerate(entries) if entry}, "param_groups": groups}


@torch.inference_mode(False)  # state outlives an evaluation in which it is loaded
def load(optimizer: Optimizer, saved: Any) -> None:
    roster = optimizer._roster
    optimizer._settings.follow(optimizer.param_groups)
    saved_state, saved_groups = _check_outline(saved)
    run = _read_run(saved_groups, optimizer)
    entries: list[Entry] = []
    settings = []
    for group, saved_group, order in _pair_groups(optimizer, saved_groups):
        settings.append(_read_settings(saved_group, group, optimizer, ours=run is not None))
        for parameter, position in zip(group["params"], order, strict=True):
            name, key = roster.names[len(entries)], saved_group["params"][position]
            entry = saved_state.get(key, {})
            if not isinstance(entry, Mapping):
                raise ValueError(f"the state is damaged: the entry of {name} is no dict")
            if run is None:
                entry = _from_torch(entry, name, optimizer.initial_state(settings[-1]), optimizer)
            # torch.distributed.checkpoint, which keys by name, drops what frozen parameters had.
            elif entry or parameter.requires_grad or not isinstance(key, str):
                _check_whole(entry, saved_group[KEY]["entries"][position], name)
            entries.append(_read_entry(entry, parameter, name, optimizer, ours=run is not None))
    if run is None:
        steps = (int(entry["step"]) for entry in entries if "step" in entry)
        run = (
            dict.fromkeys(_FIELDS) | dict.fromkeys(_COUNTS, 0) | {"updates": max(steps, default=0)}
        )
    if optimizer.average is None and "average" in (run["functions"] or ()):
        raise ValueError(
            "the state holds a Polyak average whose decay was a function, which is not saved: "
            "pass it to the optimizer as average= again"
        )
    optimizer._source.check_saved(run["privacy"], has_gradients=run["kept"] is not None)
    _commit(optimizer, run, settings, entries)


@torch.no_grad()
def _commit(
    optimizer: Optimizer, run: dict[str, Any], settings: list[Group], entries: list[Entry]
) -> None:
    parameters, progress = optimizer._roster.parameters, optimizer._progress
    groups = optimizer._settings.follow(optimizer.param_groups)
    for hyperparameters, values in zip(groups, settings, strict=True):
        hyperparameters.restore(values)
    gradients = [entry.pop("gradient", None) for entry in entries]
    optimizer._source.restart(
        run["kept"] and Gradients(parameters, gradients, *run["kept"]), run["privacy"]
    )
    masters = state.other_masters(optimizer.state)
    for parameter, entry in zip(parameters, entries, strict=True):
        if "master" in entry and parameter in masters:
            entry["master"] = masters[parameter].copy_(entry["master"])
    optimizer.state = defaultdict(
        dict, {p: e for p, e in zip(parameters, entries, strict=True) if e}
    )
    optimizer._state.forget()
    progress.updates, progress.skips = run["updates"], run["skips"]
    progress.skips_in_a_row = run["skips_in_a_row"]
    if run["loss_scale"] is not None:
        optimizer._scaler.restart(run["loss_scale"], run["good_steps"], run["bad_steps"])
    if run["clip_norm"] is not None:
        optimizer.clip_norm = run["clip_norm"]
    if run["average"] is not None and not callable(optimizer.average):
        optimizer.average = run["average"]
    optimizer.report = Report((progress.updates, progress.skips))


def _check_outline(saved: Any) -> tuple[Mapping[Any, Any], Sequence[Group]]:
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


def _read_run(groups: Sequence[Group], optimizer: Optimizer) -> dict[str, Any] | None:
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
        if missing := _FIELDS - run.keys():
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
    for key in _COUNTS:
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


def _pair_groups(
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


def _read_settings(saved: Group, group: Group, optimizer: Optimizer, ours: bool) -> Group:
    settings = {key: copy.deepcopy(v) for key, v in saved.items() if key not in _NOT_SETTINGS}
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


def _from_torch(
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


def _check_whole(entry: Mapping[str, Any], listing: Any, name: str) -> None:
    if missing := set(str(listing).split()) - entry.keys():
        raise ValueError(f"the state is incomplete: the {min(missing)} of {name} is missing")
    if _listing(entry) != listing:
        raise ValueError(f"the state is damaged: {name} should have only {listing!r}")


@torch.no_grad()
def _read_entry(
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
        elif key != "gradient" and sharded.local(value).to_dense().isnan().any():
            raise ValueError(f"{label} is damaged: it holds a NaN")
        elif key != "master" or parameter.dtype in HALF:
            result[key] = state.new_like(parameter).copy_(value.to_dense())
    return result


def _listing(entry: Mapping[str, Any]) -> str:
    return sys.intern(" ".join(sorted(map(str, entry))))


def _number(option: Any) -> float | None:
    return None if option is None or callable(option) else float(option)


def _plain(value: Any) -> Any:
    """A snapshot that `weights_only=True` can load, which NumPy's numbers are not."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
