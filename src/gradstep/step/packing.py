"""Which of a parameter's state is in 8 bits, and the change from one form to the other.

An entry shows its form by its dtypes. Only one parameter's state is ever wide on the way.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradstep.compat import dtensor
from gradstep.kernels import codecs, recoding
from gradstep.kernels.element import HALF
from gradstep.kernels.interpreter import memory_order
from gradstep.kernels.rule import Rule
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.specs import EXTRA_BITS, CodeSpec, ScaleSpec, StateSpec, has_whole_blocks

SMALLEST = 4096  # elements. A smaller tensor stays wide, since it would save next to nothing.
ORDER = "block_order"  # in an entry whose blocks follow another order than that of its dimensions

Names = tuple[str, ...]


def wanted(group: GroupSpec, parameter: Tensor) -> Names:
    """The moments to keep in 8 bits. A block cannot span two shards of a DTensor."""
    if dtensor.is_sharded(parameter) and not (
        can_be_cut(parameter) and dtensor.is_cut_by_rows(parameter)
    ):
        return ()
    return group.packed if parameter.numel() >= SMALLEST else ()


def wants_extra_bits(group: GroupSpec, parameter: Tensor) -> bool:
    return group.is_compact and parameter.dtype in HALF and parameter.numel() >= SMALLEST


def can_be_cut(parameter: Tensor) -> bool:
    """Whether a cut between rows leaves every block whole."""
    return has_whole_blocks(parameter) and _order(parameter)[0] == 0


def held(entry: Mapping[str, Any], rule: Rule) -> Names:
    return tuple([name for name, _ in rule.kinds if is_coded(entry.get(name))])


def check_unedited(entry: Mapping[str, Any], rule: Rule, owner: str) -> None:
    """Codes that were cast or joined to other numbers would be read as moments."""
    for name, _ in rule.kinds:
        if _scale_keys(rule, name)[0] in entry and not is_coded(entry.get(name)):
            raise RuntimeError(
                f"the {name} of {owner} was replaced or cast, but under compact=True it holds "
                "codes and not values. Delete the parameter's whole entry in opt.state to start it "
                "afresh, or edit the state of an optimizer that is not compact."
            )


def is_coded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int8, torch.uint8)


def lies_like(entry: Mapping[str, Any], parameter: Tensor) -> bool:
    return tuple(entry.get(ORDER, range(parameter.ndim))) == _order(parameter)


def code_specs(rule: Rule, names: Names) -> dict[str, StateSpec]:
    kinds = dict(rule.kinds)
    return {name: CodeSpec(name, stored_as=codecs.KINDS[kinds[name]].dtype) for name in names}


def scale_specs(rule: Rule, names: Names) -> dict[str, StateSpec]:
    """In the order of the kernels' columns."""
    return {key: ScaleSpec(key) for name in names for key in _scale_keys(rule, name)}


def specs_held(entry: Mapping[str, Any], group: GroupSpec) -> dict[str, StateSpec]:
    """The specs of all that a kernel may walk, for the form that this entry has."""
    names, master = held(entry, group.rule), [EXTRA_BITS] * is_coded(entry.get("master"))
    if not (names or master):
        return group.columns()
    codes = code_specs(group.rule, names) | {spec.name: spec for spec in master}
    return group.columns() | codes | scale_specs(group.rule, names)


def pack(entry: dict[str, Any], group: GroupSpec, parameter: Tensor, weight: Tensor) -> None:
    """Codes the wanted moments of an entry that is wide. Those that it lacks take their start."""
    rule, names = group.rule, wanted(group, parameter)
    specs = code_specs(rule, names) | scale_specs(rule, names)
    coded = {key: spec.allocate(weight, None) for key, spec in specs.items()}
    starts = {spec.name: spec for spec in group.state}
    if any(entry.get(name) is not None or starts[name].start for name in names):
        wide = {
            x: starts[x].allocate(weight, None) if entry.get(x) is None else entry[x] for x in names
        }
        _recode(rule, wide, coded, _order(parameter), encodes=True)
    entry.update(coded)
    if names and not lies_like(entry, parameter):
        entry[ORDER] = _order(parameter)


def unpack(entry: dict[str, Any], rule: Rule, owner: str) -> None:
    names = held(entry, rule)
    if missing := [
        key for key in scale_specs(rule, names) if not isinstance(entry.get(key), Tensor)
    ]:
        raise RuntimeError(f"the {missing[0]} of {owner} is missing from its state")
    wide = {
        x: torch.empty_like(entry[x], dtype=entry[_scale_keys(rule, x)[0]].dtype) for x in names
    }
    order = entry.get(ORDER, range(entry[names[0]].ndim))
    _recode(rule, wide, entry, order, encodes=False)
    for key in (*scale_specs(rule, names), ORDER):
        entry.pop(key, None)
    entry.update(wide)


def shortened(master: Tensor | None, weight: Tensor) -> Tensor:
    """The 8 bits that a wide master has beyond its weight's."""
    extra = EXTRA_BITS.allocate(weight, None)
    if master is not None:
        recoding.shorten(dtensor.local(master), dtensor.local(extra), weight.dtype)
    return extra


def _recode(
    rule: Rule, wide: dict[str, Tensor], coded: Mapping[str, Tensor], order: Any, encodes: bool
) -> None:
    kinds = {name: kind for name, kind in rule.kinds if name in wide}
    parts = {x: [dtensor.local(coded[key]) for key in (x, *_scale_keys(rule, x))] for x in kinds}
    recoding.recode(kinds, {x: dtensor.local(wide[x]) for x in kinds}, parts, order, encodes)


def _scale_keys(rule: Rule, name: str) -> list[str]:
    return [f"{name}_{scale}" for scale in codecs.KINDS[dict(rule.kinds)[name]].scales]


def _order(parameter: Tensor) -> tuple[int, ...]:
    return (
        tuple(range(parameter.ndim))
        if parameter.is_contiguous()
        else memory_order(dtensor.local(parameter))
    )
