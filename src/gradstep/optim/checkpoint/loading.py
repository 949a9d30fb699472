"""Reads the whole of a state before any of it is taken, so that a refusal changes nothing."""

from collections.abc import Mapping
from typing import Any

import torch

from gradstep.aliases import Group
from gradstep.optim.checkpoint import from_torch
from gradstep.optim.checkpoint.entries import read_entry
from gradstep.optim.checkpoint.format import FIELDS, KEY, Parts
from gradstep.optim.checkpoint.pairing import pair_groups
from gradstep.optim.checkpoint.reading import (
    check_functions,
    check_outline,
    check_rules,
    check_whole,
    read_run,
    read_settings,
    users_own,
)
from gradstep.step.gradients import Gradients
from gradstep.step.progress import COUNTS
from gradstep.step.source import SourceState
from gradstep.step.state import Entries, Entry


@torch.inference_mode(False)  # state outlives an evaluation in which it is loaded
@torch.no_grad()
def load(parts: Parts, saved: Any) -> None:
    saved_state, saved_groups = check_outline(saved)
    if "live_weights" in saved:
        raise ValueError(
            "this checkpoint's model is the average, and the weights to go on from are in "
            "state['live_weights']. Resume with the GradstepTrainer or GradstepCallback that saved "
            "it, or pop that entry and pass it to model.load_state_dict(..., strict=False)."
        )
    is_ours = not from_torch.is_torchs(saved_state, saved_groups)
    own = users_own(saved_state, saved_groups, is_ours)
    run = read_run(saved_groups) if is_ours else None
    version = run["format_version"] if run else None
    readers, entries, settings = parts.hyper.readers, list[Entry](), list[Group]()
    if is_ours:
        check_rules(readers, saved_groups)
    pairs = pair_groups(parts.parameters, [each.group for each in readers], saved_groups, is_ours)
    saved_groups = [saved_groups[index] for index, _ in pairs]
    for reader, saved_group, (_, order) in zip(readers, saved_groups, pairs, strict=True):
        values, spec = read_settings(parts, reader, saved_group, is_ours)
        settings.append(values)
        for parameter, position in zip(reader.group["params"], order, strict=True):
            name, key = parts.parameters.names[len(entries)], saved_group["params"][position]
            entry = saved_state.get(key, {})
            if not isinstance(entry, Mapping):
                raise ValueError(f"the state is damaged: the entry of {name} is no dict")
            if not is_ours:
                entry = from_torch.complete_entry(entry, name, spec, parameter)
            # torch.distributed.checkpoint, which keys by name, drops what frozen parameters had.
            elif entry or parameter.requires_grad or not isinstance(key, str):
                check_whole(entry, saved_group[KEY]["entries"][position], name)
            entries.append(
                read_entry(entry, parameter, name, spec, parts.strategy.sharding, version)
            )
    if run is None:
        steps = (int(entry["step"]) for entry in entries if "step" in entry)
        run = dict.fromkeys(FIELDS) | dict.fromkeys(COUNTS, 0) | {"updates": max(steps, default=0)}
    else:
        check_functions(parts, list(zip(readers, saved_groups, strict=True)))
    _commit(parts, run, settings, entries, own)


def _commit(
    parts: Parts, run: dict[str, Any], settings: list[Group], entries: list[Entry], own: Entries
) -> None:
    tensors, hyper = parts.parameters.tensors, parts.hyper
    gradients = [entry.pop("gradient", None) for entry in entries]
    accumulated = run["kept"] and Gradients(tensors, gradients, *run["kept"])
    parts.source.load_state_dict(SourceState(accumulated, run["privacy"]))  # the last to raise
    for reader, values in zip(hyper.readers, settings, strict=True):
        reader.restore(values)
    if run["clip_norm"] is not None:
        hyper.clip_norm = run["clip_norm"]
    if run["average"] is not None and not callable(hyper.average):
        hyper.average = run["average"]
    hyper.skip_spikes = run.get("skip_spikes", hyper.skip_spikes)
    loaded = {p: entry for p, entry in zip(tensors, entries, strict=True) if entry}
    parts.engine.load_state_dict(loaded | own, run)
    if not parts.strategy.after_load():
        parts.source.clear()
    parts.average.buffers.load_state_dict(run.get("buffers", {}), run["updates"])
    parts.average.after_change()
