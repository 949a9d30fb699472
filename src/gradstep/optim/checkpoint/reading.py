"""Checks the parts of a saved state against an optimizer, and copies them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradstep.aliases import Group
from gradstep.optim.checkpoint import from_torch
from gradstep.optim.checkpoint.format import (
    COMPACT_FORMAT,
    FIELDS,
    FORMAT,
    KEY,
    NOT_SETTINGS,
    Parts,
    list_keys,
    split_average,
)
from gradstep.optim.checkpoint.plain import is_data, restored
from gradstep.optim.hyperparameters import GroupReader
from gradstep.ranges import CLIP_NORM, FRACTION, NOT_NEGATIVE, POSITIVE
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.progress import Progress
from gradstep.step.state import Entries


def check_outline(saved: Any) -> tuple[Mapping[Any, Any], Sequence[Group]]:
    if not isinstance(saved, Mapping):
        raise TypeError(f"an optimizer's state is a dict, not a {type(saved).__name__}")
    if missing := {"state", "param_groups"} - saved.keys():
        inner = [k for k, x in saved.items() if isinstance(x, Mapping) and "param_groups" in x]
        hint = f". Did you mean its entry {inner[0]!r}?" if inner else ""
        raise ValueError(f"this is not a whole optimizer state: {min(missing)!r} is missing{hint}")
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
    return entries, groups


def users_own(entries: Mapping[Any, Any], groups: Sequence[Group], is_ours: bool) -> Entries:
    """What stands under a key of another kind than the parameters' keys."""
    keys = {key for group in groups for key in group["params"]}
    kinds, unlisted = set(map(type, keys)), entries.keys() - keys
    strays = {key for key in unlisted if type(key) in kinds}
    # torch loads a state from which a group was deleted. If no entry is listed, all would be lost.
    if strays and (is_ours or keys.isdisjoint(entries)):
        raise ValueError(f"the state has entries for parameters in no group: {strays}")
    return {key: copy.deepcopy(entries[key]) for key in entries if key in unlisted - strays}


def read_run(groups: Sequence[Group]) -> dict[str, Any]:
    """Our own entries, checked."""
    for group in groups:
        run = group.get(KEY)
        if not isinstance(run, Mapping):
            raise ValueError(f"the state is incomplete: a group's {KEY!r} entry is missing")
        version = run.get("format_version")
        if isinstance(version, int) and version > COMPACT_FORMAT:
            raise ValueError(
                f"the state has format version {version}, which is newer than this gradstep "
                f"({COMPACT_FORMAT}): upgrade gradstep"
            )
        if missing := FIELDS - run.keys():
            raise ValueError(f"the state is incomplete: {min(missing)!r} is missing")
        if version not in (FORMAT, COMPACT_FORMAT):
            raise ValueError(f"the state is damaged: its format version is {version!r}")
        if not isinstance(run["functions"], list):
            raise ValueError(f"the state is damaged: functions is {run['functions']!r}")
        if not isinstance(run["entries"], list) or len(run["entries"]) != len(group["params"]):
            raise ValueError("the state is damaged: a group's 'params' and 'entries' disagree")
    run = dict(groups[0][KEY])
    Progress.check_saved(run)
    run["average"], run["buffers"] = split_average(run["average"])
    if not isinstance(buffers := run["buffers"], Mapping) or not all(
        isinstance(x, Tensor) and x.is_floating_point() for x in buffers.values()
    ):
        raise ValueError("the state is damaged: the averages of the buffers are no tensors")
    for key, allowed in ("clip_norm", CLIP_NORM), ("average", FRACTION), ("skip_spikes", POSITIVE):
        if run.get(key) is not None:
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


def check_functions(parts: Parts, pairs: Sequence[tuple[GroupReader, Group]]) -> None:
    """Without its schedule, a run would go on at another rate or decay."""
    missing = set()
    for reader, saved in pairs:
        group = reader.group
        # A scheduler of torch's, which leaves "initial_lr", may take over from a function.
        has_rates = reader.schedule is not None or callable(group["lr"]) or "initial_lr" in group
        given = {"lr": has_rates, "average": callable(parts.hyper.average)}
        missing |= {name for name in given if name in saved[KEY]["functions"] and not given[name]}
    if missing:
        arguments = " and ".join(f"{name}=" for name in sorted(missing))
        raise ValueError(
            f"the run had a schedule for {arguments}, and functions are not saved: pass it to the "
            "optimizer again. To go on at a constant, pass a function such as lambda n: 1e-4."
        )


def check_rules(readers: Sequence[GroupReader], groups: Sequence[Group]) -> None:
    """Before groups are paired, since another optimizer may have split its own otherwise."""
    ours = sorted({reader.algorithm.name for reader in readers})
    if (theirs := sorted({str(group[KEY]["rule"]) for group in groups})) != ours:
        raise ValueError(
            f"the state was saved by {' and '.join(theirs)}, another rule than "
            f"{' and '.join(ours)}. To change the rule, load only the model's weights."
        )


def read_settings(
    parts: Parts, reader: GroupReader, saved: Group, ours: bool
) -> tuple[Group, GroupSpec]:
    group, algorithm = reader.group, reader.algorithm
    if ours and saved[KEY]["rule"] != algorithm.name:
        raise ValueError(
            f"the state was saved by {saved[KEY]['rule']}, another rule than {algorithm.name}"
        )
    saved = saved if ours else from_torch.complete_settings(saved, group)
    settings = {k: restored(v, group.get(k)) for k, v in saved.items() if k not in NOT_SETTINGS}
    wanted = {key for key, value in algorithm.defaults.items() if is_data(value)} | {"lr"}
    if missing := wanted - settings.keys():
        raise ValueError(f"the state has no {min(missing)!r}: it is partial, or of another rule")
    is_constant = reader.schedule is None and not callable(group["lr"])
    if ours and "lr" in saved[KEY]["functions"] and is_constant:
        del settings["lr"]  # a scheduler has taken over
    settings = {key: group[key] for key in algorithm.defaults} | settings
    return settings, parts.hyper.check(settings, algorithm, parts.initial_state)


def check_whole(entry: Mapping[str, Any], listing: Any, name: str) -> None:
    if missing := set(str(listing).split()) - entry.keys():
        raise ValueError(f"the state is incomplete: the {min(missing)} of {name} is missing")
    if list_keys(entry) != listing:
        raise ValueError(f"the state is damaged: {name} should have only {listing!r}")
