"""An optimizer as a `state_dict`."""

from typing import Any

import numpy as np
from torch import Tensor

from gradstep.optim import combinations
from gradstep.optim.checkpoint.format import FORMAT, KEY, NOT_SETTINGS, Parts, list_keys
from gradstep.step.strategy import Capability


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
    state = parts.strategy.full_state(None, parts.is_idle)
    hyper.show(engine.learning_rates)  # which a parameter server may have moved on
    entries = [dict(state.get(parameter, {})) for parameter in parameters.tensors]
    for entry in entries:
        if isinstance(entry.get("step"), Tensor):
            entry["step"] = entry["step"].clone()  # a view of all counts
    for entry, gradient in zip(entries, accumulated.copies() if accumulated else (), strict=False):
        if gradient is not None:
            entry["gradient"] = gradient
    run = engine.progress.state_dict() | {
        "format_version": FORMAT,
        "clip_norm": _number(hyper.clip_norm),
        "average": _number(hyper.average),
        "privacy": ledger,
        "kept": accumulated and (accumulated.unit, accumulated.examples, accumulated.loss_scale),
    }
    groups, start = [], 0
    for reader in hyper.readers:
        reader.adopt_schedule()
        group = reader.group
        indices = range(start, start := start + len(group["params"]))
        saved = {
            key: _plain(value)
            for key, value in group.items()
            if key not in NOT_SETTINGS - {"rule"} and not callable(value)
        }
        saved["params"] = list(indices)
        if names := parameters.given_names(group):
            saved["param_names"] = names
        functions = {"lr": reader.schedule, "average": hyper.average}
        saved[KEY] = run | {
            "rule": reader.algorithm.name,
            "entries": [list_keys(entries[i]) for i in indices],  # so that a loss shows
            "functions": [name for name, value in functions.items() if callable(value)],
        }
        groups.append(saved)
    # As in torch, users may keep things of their own in the state, under other keys.
    own = {k: v for k, v in engine.state.entries.items() if not isinstance(k, Tensor | int)}
    return {"state": {i: e for i, e in enumerate(entries) if e} | own, "param_groups": groups}


def _number(option: Any) -> float | None:
    return None if option is None or callable(option) else float(option)


def _plain(value: Any) -> Any:
    """A snapshot that `weights_only=True` can load, which NumPy's numbers are not."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
