"""Checks one parameter's saved state, and copies it into the form that its optimizer keeps."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.optim.checkpoint.format import COMPACT_FORMAT, unmark_codes
from gradstep.ranges import FINITE, NOT_NEGATIVE
from gradstep.step import packing
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.sharding import Sharding
from gradstep.step.specs import GRADIENT
from gradstep.step.state import Entry


def read_entry(
    saved: Mapping[str, Any],
    parameter: Tensor,
    name: str,
    group: GroupSpec,
    sharding: Sharding,
    version: int | None,
) -> Entry:
    """Copies, on the parameter's device, and never cast to its half precision.

    `version` is that of the format, and None for torch's. A master in 8 bits stays so until the
    next step, since it builds on a weight that may be loaded later.
    """
    if version == COMPACT_FORMAT:
        saved = unmark_codes(saved, group.rule)
    if is_lazy(parameter):
        if GRADIENT.name in saved or (saved and (group.trace().calls or version == COMPACT_FORMAT)):
            raise ValueError(f"{name} is lazy, and cannot take this state: load the model first")
        parameter = _materialized_like(parameter, [saved.get(key) for key in group.columns()])
    entry = _checked(saved, parameter, name, group, version)
    held, wanted = packing.held(entry, group.rule), packing.wanted(group, parameter)
    if held and (held != wanted or not packing.lies_like(entry, parameter)):
        packing.unpack(entry, group.rule, name)
    weight = sharding.local(parameter, parameter)
    for key, spec in (packing.specs_held(entry, group) | group.shaped(parameter)).items():
        if key in entry and (value := entry.pop(key)) is not None and spec.applies_to(parameter):
            entry[key] = spec.conform(sharding.local(parameter, value), weight, name)
    # What a compact run kept wide, it had a reason to.
    may_pack = (held or version != COMPACT_FORMAT) and not packing.held(entry, group.rule)
    if may_pack and not entry.keys().isdisjoint(wanted):
        packing.pack(entry, group, parameter, weight)
    is_wide = "master" in entry and not packing.is_coded(entry["master"])
    if version != COMPACT_FORMAT and is_wide and packing.wants_extra_bits(group, parameter):
        entry["master"] = packing.shortened(entry["master"], weight)
    return entry


def _checked(
    saved: Mapping[str, Any], parameter: Tensor, name: str, group: GroupSpec, version: int | None
) -> Entry:
    specs = packing.specs_held(saved, group) if version == COMPACT_FORMAT else group.columns()
    specs |= group.shaped(parameter) | {GRADIENT.name: GRADIENT}
    if (
        missing := packing.scale_specs(group.rule, packing.held(saved, group.rule)).keys()
        - saved.keys()
    ):
        raise ValueError(f"the state is incomplete: the {min(missing)} of {name} is missing")
    if sorted(saved.get(packing.ORDER, range(parameter.ndim))) != list(range(parameter.ndim)):
        raise ValueError(f"the state is damaged: the {packing.ORDER} of {name} fits no such tensor")
    entry = Entry()
    for key, value in saved.items():
        if key in group.rule.counters:
            count = (NOT_NEGATIVE if key == "step" else FINITE).check(
                f"the saved {key} of {name}", value
            )
            entry[key] = torch.scalar_tensor(count, dtype=torch.float64, device="cpu")
        elif (spec := specs.get(key)) is None:
            entry[key] = copy.deepcopy(value)  # the user's own
        else:
            value = spec.check_saved(value, parameter, name, may_be_half=version is None)
            entry[key] = Gradients([parameter], [value]).copies()[0] if spec is GRADIENT else value
    return entry


def _materialized_like(lazy: Tensor, saved: Sequence[Any]) -> Tensor:
    """The state gives the shape. The first step checks it against the one that the model takes."""
    shape = next((x.shape for x in saved if isinstance(x, Tensor)), ())
    return torch.empty(shape, dtype=lazy.dtype, device=lazy.device)
