"""Reads the whole of a state before any of it is taken, so that a refusal changes nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from gradstep.aliases import Group
from gradstep.optim.checkpoint.format import COUNTS, FIELDS, KEY
from gradstep.optim.checkpoint.reading import (
    check_outline,
    check_whole,
    from_torch,
    pair_groups,
    read_entry,
    read_run,
    read_settings,
)
from gradstep.step import state
from gradstep.step.gradients import Gradients
from gradstep.step.report import Report
from gradstep.step.state import Entry

if TYPE_CHECKING:
    from gradstep.optim.optimizer import Optimizer


@torch.inference_mode(False)  # state outlives an evaluation in which it is loaded
def load(optimizer: Optimizer, saved: Any) -> None:
    roster = optimizer._roster
    optimizer._settings.follow(optimizer.param_groups)
    saved_state, saved_groups = check_outline(saved)
    run = read_run(saved_groups, optimizer)
    entries: list[Entry] = []
    settings = []
    for group, saved_group, order in pair_groups(optimizer, saved_groups):
        settings.append(read_settings(saved_group, group, optimizer, ours=run is not None))
        for parameter, position in zip(group["params"], order, strict=True):
            name, key = roster.names[len(entries)], saved_group["params"][position]
            entry = saved_state.get(key, {})
            if not isinstance(entry, Mapping):
                raise ValueError(f"the state is damaged: the entry of {name} is no dict")
            if run is None:
                entry = from_torch(entry, name, optimizer.initial_state(settings[-1]), optimizer)
            # torch.distributed.checkpoint, which keys by name, drops what frozen parameters had.
            elif entry or parameter.requires_grad or not isinstance(key, str):
                check_whole(entry, saved_group[KEY]["entries"][position], name)
            entries.append(read_entry(entry, parameter, name, optimizer, ours=run is not None))
    if run is None:
        steps = (int(entry["step"]) for entry in entries if "step" in entry)
        run = dict.fromkeys(FIELDS) | dict.fromkeys(COUNTS, 0) | {"updates": max(steps, default=0)}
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
    loaded = {p: entry for p, entry in zip(parameters, entries, strict=True) if entry}
    state.share_masters(loaded, optimizer.state)
    optimizer.state = defaultdict(dict, loaded)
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
    optimizer._replica.loaded()
