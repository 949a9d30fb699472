"""An optimizer as a `state_dict`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradstep.optim import combinations
from gradstep.optim.checkpoint.format import (
    COMPACT_FORMAT,
    FORMAT,
    KEY,
    NOT_SETTINGS,
    Parts,
    list_keys,
    mark_codes,
)
from gradstep.optim.checkpoint.pairing import names_by_group, samples_by_group
from gradstep.optim.checkpoint.plain import is_data, to_plain
from gradstep.step import packing
from gradstep.step.strategy import Capability

_COUNTERS_IN_A_STORAGE = 32  # `pickle` writes a whole storage for each of its views


def save(parts: Parts) -> dict[str, Any]:
    parameters, hyper, engine = parts.parameters, parts.hyper, parts.engine
    accumulated, ledger = parts.source.state_dict()
    if accumulated is not None:
        try:
            combinations.require(Capability.SAVED_GRADIENTS, parts.strategy.cannot)
        except RuntimeError as error:
            if parts.strategy.sharding.is_sharded:  # the others wait to gather the state
                parts.strategy.abort(error)
            raise
    parts.average.settle()
    state = parts.strategy.full_state(None, parts.is_idle)
    hyper.show(engine.learning_rates)  # which a parameter server may have moved on
    entries = [
        _loadable(state.get(parameter, {}), f"the state of {name}")
        for name, parameter in zip(parameters.names, parameters.tensors, strict=True)
    ]
    rules = [hyper.readers[index].algorithm.rule for index in parameters.groups]
    _copy_counters(
        [(entry, key) for entry, rule in zip(entries, rules, strict=True) for key in rule.counters]
    )
    if hyper.compact:
        entries = [
            mark_codes(x, packing.held(x, rule)) for x, rule in zip(entries, rules, strict=True)
        ]
    for entry, gradient in zip(entries, accumulated.copies() if accumulated else (), strict=False):
        if gradient is not None:
            entry["gradient"] = gradient
    run = engine.progress.state_dict() | {
        "format_version": COMPACT_FORMAT if hyper.compact else FORMAT,
        "clip_norm": _number(hyper.clip_norm),
        "average": _number(hyper.average),
        "privacy": ledger,
        "kept": accumulated and (accumulated.unit, accumulated.examples, accumulated.loss_scale),
    }
    if hyper.skip_spikes is not None:
        run["skip_spikes"] = _number(hyper.skip_spikes)
        run["recent_norms"] = engine.progress.recent_norms.padded()
    groups, start = [], 0
    live_groups = [reader.group for reader in hyper.readers]
    names = names_by_group(parameters, live_groups)
    samples = samples_by_group(live_groups, names)
    for index, reader in enumerate(hyper.readers):
        reader.adopt_schedule()
        group = reader.group
        indices = range(start, start := start + len(group["params"]))
        saved = {
            to_plain(key): to_plain(value)
            for key, value in group.items()
            if key not in NOT_SETTINGS - {"rule"} and is_data(value)
        }
        saved["params"] = list(indices)
        if any(names[index]):
            saved["param_names"] = to_plain(names[index])
        functions = {"lr": reader.schedule, "average": hyper.average}
        saved[KEY] = run | {
            "rule": reader.algorithm.name,
            "entries": [list_keys(entries[i]) for i in indices],  # so that a loss shows
            # torch.distributed.checkpoint drops an empty list from a full state.
            "functions": [name for name, x in functions.items() if callable(x)] or ["none"],
        }
        if samples:
            saved[KEY]["samples"] = samples[index]
        groups.append(saved)
    if buffers := parts.average.buffers.state_dict(with_all_keys=parts.average.is_on):
        groups[0][KEY]["average"] = run["average"], buffers
    # As in torch, users may keep things of their own in the state, under other keys.
    own = {k: v for k, v in engine.state.entries.items() if not isinstance(k, Tensor | int)}
    own = _loadable(own, "opt.state")
    return {"state": {i: e for i, e in enumerate(entries) if e} | own, "param_groups": groups}


def _copy_counters(places: list[tuple[dict[str, Any], str]]) -> None:
    """The live ones are views of one array. Copies share storages, each a record in a file."""
    kinds = defaultdict(list)
    for entry, key in places:
        if isinstance(counter := entry.get(key), Tensor):
            kinds[counter.dtype, counter.device, counter.shape].append((entry, key))
    for alike in kinds.values():
        for start in range(0, len(alike), _COUNTERS_IN_A_STORAGE):
            some = alike[start : start + _COUNTERS_IN_A_STORAGE]
            copies = torch.stack([entry[key] for entry, key in some]).unbind()
            for (entry, key), copy in zip(some, copies, strict=True):
                entry[key] = copy


def _number(option: Any) -> float | None:
    return None if option is None or callable(option) else float(option)


def _loadable(entry: Mapping[Any, Any], owner: str) -> dict[Any, Any]:
    """Tensors stay the live ones. No constructor would bring back a value that we left out."""
    result = {}
    for key, value in entry.items():
        try:
            result[to_plain(key)] = value if isinstance(value, Tensor) else to_plain(value)
        except TypeError as error:
            raise TypeError(
                f"{key!r} in {owner} cannot be saved, because {error}. Keep plain data there, or "
                "pass its class to torch.serialization.add_safe_globals."
            ) from None
    return result
