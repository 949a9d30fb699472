"""An optimizer as a `state_dict`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from gradstep.optim.checkpoint.format import FORMAT, KEY, NOT_SETTINGS, list_keys

if TYPE_CHECKING:
    from gradstep.optim.optimizer import Optimizer


def save(optimizer: Optimizer) -> dict[str, Any]:
    roster, progress, scaler = optimizer._roster, optimizer._progress, optimizer._scaler
    state = optimizer._replica.whole(optimizer.state)
    entries = [dict(state.get(parameter, {})) for parameter in roster.parameters]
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
            if key not in NOT_SETTINGS and not callable(value)
        }
        saved["params"] = list(indices)
        if names := roster.given_names(group):
            saved["param_names"] = names
        # What each parameter had, so that a loss shows.
        saved[KEY] = run | {"entries": [list_keys(entries[i]) for i in indices]}
        functions = {"lr": hyperparameters.schedule, "average": optimizer.average}
        saved[KEY]["functions"] = [name for name, value in functions.items() if callable(value)]
        groups.append(saved)
    return {"state": {i: entry for i, entry in enumerate(entries) if entry}, "param_groups": groups}


def _number(option: Any) -> float | None:
    return None if option is None or callable(option) else float(option)


def _plain(value: Any) -> Any:
    """A snapshot that `weights_only=True` can load, which NumPy's numbers are not."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.detach().clone() if isinstance(value, Tensor) else value
