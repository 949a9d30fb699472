"""One parameter's state, made ready for a step, as a row of the table."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.kernels import checks
from gradstep.kernels.element import TRAINABLE, Variant, new_like
from gradstep.kernels.executor import Row
from gradstep.step import packing
from gradstep.step.hyperparameters import GroupSpec
from gradstep.step.parameters import Parameters, check_trainable
from gradstep.step.sharding import Sharding
from gradstep.step.specs import AVERAGE, EXTRA_BITS, MASTER, StateSpec

Entry = dict[str, Any]
Entries = dict[Any, Entry]  # by parameter, apart from what users put there themselves


class Stock(NamedTuple):
    """What the slots of a table are built from."""

    parameters: Parameters
    entries: Entries
    shared: dict[Tensor, list[Entry]]  # other optimizers' entries that hold a master
    sharding: Sharding
    backend: str
    note: Callable[[tuple[Tensor, str]], Any]  # is told of each tensor that is created
    sparse: Collection[int] = ()  # rows that were, so that tables may take turns without a rebuild


class Slot:
    """Creates what the parameter lacks, and follows it to another device, dtype or layout."""

    def __init__(
        self, stock: Stock, i: int, group: GroupSpec, averaged: bool, gradient: Any
    ) -> None:
        self._stock, self._index, self._group = stock, i, group
        self._parameter = parameter = stock.parameters.tensors[i]
        self._name = name = stock.parameters.names[i]
        has_gradient, rule = gradient is not None, group.rule
        has_memory = has_gradient or not (is_lazy(parameter) or parameter.layout != torch.strided)
        if has_memory and (checks.lost_storage(dtensor.local(parameter)) or parameter.is_meta):
            raise RuntimeError(f"{name} has no storage: it was freed, or is a meta tensor")
        self._weight = stock.sharding.local(parameter, parameter) if has_memory else torch.empty(0)
        self._entry = entry = stock.entries.get(parameter, {}) if has_memory else {}
        self._has_average = (
            averaged and has_memory and (parameter.requires_grad or "average" in entry)
        )
        is_sparse = gradient.is_sparse if has_gradient else i in stock.sparse
        self._is_sparse = group.is_sparse and is_sparse
        if has_gradient or self._has_average:
            check_trainable(parameter, name)
        if has_gradient:
            group.check_shape(parameter, name)

        self._shaped = group.shaped(parameter) if has_gradient or "step" in entry else {}
        own = [*[MASTER] * MASTER.applies_to(self._weight), *[AVERAGE] * averaged]
        # Plain SGD keeps nothing, so the step at which it gains momentum counts as its first.
        counts = [StateSpec("step")] * bool(group.state or not rule.states)
        self._needed = {x.name: x for x in (*counts, *group.state, *self._shaped.values(), *own)}
        # Blocks span rows, so a table whose gradient is sparse keeps its moments wide.
        packed = packing.wanted(group, parameter) if has_memory and not self._is_sparse else ()
        self._conform(packed if has_gradient else packing.held(entry, rule))
        before = {key for key, value in entry.items() if value is not None}
        try:
            if has_gradient:
                self._provide_all(packed)
            elif self._has_average:
                self._provide(own)
        finally:
            self._note_new(before)

        self.is_ready = has_gradient or (has_memory and self._is_complete(packed))
        self._is_ours = not stock.sharding.is_sharded or self._weight.numel() > 0
        has_spread = rule.reads_spread and stock.sharding.replicas > 1 and self._is_ours
        self.spread = new_like(self._weight) if has_spread and self.is_ready else None

    def row(self) -> Row:
        group, entry, rule = self._group, self._entry, self._group.rule
        is_ready, has_average = self.is_ready and self._is_ours, self._has_average and self._is_ours
        packed = packing.held(entry, rule) if is_ready else ()
        # What no kernel will walk is spared its checks.
        walked = self._needed if is_ready else ("master", "average") * has_average
        state = [entry.get(key) if key in walked else None for key in group.columns()]
        state += [self.spread] * rule.reads_spread
        state += map(entry.__getitem__, packing.scale_specs(rule, packed))
        packed += ("master",) * packing.is_coded(entry.get("master"))
        is_staged = is_ready and group.trace().calls and self._parameter.numel()
        return Row(
            self._name,
            self._stock.parameters.groups[self._index],
            Variant(rule, group.flags, self._weight.dtype, has_average, packed=packed),
            (None, *map(dtensor.local, (self._weight, *state))),
            dormant=not (is_ready or has_average),
            sparse=self._is_sparse,
            parameter=self._parameter if is_staged else None,
            own_state={key: entry[key] for key in self._shaped} if is_staged else {},
        )

    def _conform(self, packed: packing.Names) -> None:
        entry, weight, rule = self._entry, self._weight, self._group.rule
        packing.check_unedited(entry, rule, self._name)
        if (held := packing.held(entry, rule)) and (
            held != packed or not packing.lies_like(entry, self._parameter)
        ):
            packing.unpack(entry, rule, self._name)
        for key, spec in (packing.specs_held(entry, self._group) | self._shaped).items():
            if not spec.applies_to(weight):
                entry.pop(key, None)
            elif key in entry and not spec.fits(entry[key], weight) and entry[key] is not None:
                copy, theirs = spec.conform(entry[key], weight, self._name), self._others_master()
                entry[key] = theirs if key == "master" and theirs is not None else copy

    def _is_complete(self, packed: packing.Names) -> bool:
        """Whether a gradient that comes later would find all its state, in the right form."""
        entry = self._entry
        return (
            self._weight.dtype in TRAINABLE
            and all(entry.get(key) is not None for key in self._needed)
            and packing.held(entry, self._group.rule) == packed
            and self._has_its_master()
        )

    def _provide_all(self, packed: packing.Names) -> None:
        if packed and not packing.held(self._entry, self._group.rule):
            packing.pack(self._entry, self._group, self._parameter, self._weight)
        if "master" in self._needed:
            self._provide_master()
        self._provide(self._needed.values())

    def _provide(self, specs: Iterable[StateSpec]) -> None:
        """Creates those that are missing."""
        entry = self._entry
        for spec in (spec for spec in specs if entry.get(spec.name) is None):
            if spec is MASTER:
                self._provide_master()
            elif spec.name in self._group.rule.counters:
                entry[spec.name] = spec.start
            else:
                entry[spec.name] = spec.allocate(self._weight, entry.get("master"))

    def _others_master(self) -> Tensor | None:
        masters = (entry["master"] for entry in self._stock.shared.get(self._parameter, ()))
        fitting = (
            x for x in masters if MASTER.fits(x, self._weight) or EXTRA_BITS.fits(x, self._weight)
        )
        return next(fitting, None)

    def _wants_extra_bits(self) -> bool:
        theirs = self._others_master()
        is_free = theirs is None or packing.is_coded(theirs)
        return is_free and packing.wants_extra_bits(self._group, self._parameter)

    def _has_its_master(self) -> bool:
        return packing.is_coded(self._entry.get("master")) == self._wants_extra_bits()

    def _provide_master(self) -> None:
        """Optimizers that share a weight share its master, which is wide if any needs it so."""
        entry, theirs = self._entry, self._others_master()
        if (ours := entry.get("master")) is not None and self._has_its_master():
            return
        if self._wants_extra_bits():
            entry["master"] = packing.shortened(ours, self._weight) if theirs is None else theirs
            return
        master = MASTER.allocate(self._weight, ours if theirs is None else theirs)
        for each in entry, *self._stock.shared.get(self._parameter, ()):
            each["master"] = master

    def _note_new(self, before: set[str]) -> None:
        """Scales count as new only with their codes, or undoing a step would part them."""
        entry, rule = self._entry, self._group.rule
        recoded = tuple(name for name in packing.held(entry, rule) if name in before)
        spared = {*packing.scale_specs(rule, recoded), *[packing.ORDER] * bool(recoded)}
        for key in entry.keys() - before - spared:
            self._stock.note((self._parameter, key))
            self._stock.entries[self._parameter] = entry
