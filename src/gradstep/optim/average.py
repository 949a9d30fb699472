"""The weights to evaluate with, wherever they are held: what `averaged` and its twins read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from operator import gt, is_, itemgetter, sub
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.compat import dtensor
from gradstep.compat.internals import storage_holders, version_of
from gradstep.compat.spectral_norm import singular_vectors
from gradstep.optim.hyperparameters import HyperparameterReader
from gradstep.optim.twin import Twin
from gradstep.step import averaging
from gradstep.step.buffer_average import BufferAverage
from gradstep.step.engine import Engine
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.players import Registry
from gradstep.step.specs import precise_copy
from gradstep.step.state import Entries, is_given
from gradstep.step.strategy import Strategy

_value = itemgetter(1)


class Average:
    """The Polyak average if there is one, and else a schedule-free rule's evaluation weights."""

    def __init__(self, engine: Engine, strategy: Strategy, hyper: HyperparameterReader) -> None:
        self._engine, self._strategy, self._hyper = engine, strategy, hyper
        self.buffers = BufferAverage(engine.parameters)
        self.generation = 0  # grows whenever the values may have changed
        self._twins = Registry[Twin]()
        self._in_model: dict[Tensor, Tensor] = {}  # inside `averaged()`
        # A twin may be read on one rank alone, so sharded state is gathered after every step.
        self._gathers, self._gathered = False, Entries()
        self._gathered_decay = 1.0  # of the last term, which the gathered averages lack

    @property
    def lock(self) -> Any:
        return self._engine.lock

    @property
    def is_on(self) -> bool:
        return self._hyper.average is not None or self._hyper.has_evaluation_weights

    def require(self) -> None:
        if not self.is_on:
            raise RuntimeError("there is no average to use: pass average=0.999, for example")

    def settle(self) -> None:
        with self.lock:
            self._engine.synchronize()
            self._engine.state.settle_average()

    def before_step(self) -> None:
        """So that even a tensor that was taken out of a twin is at most one update behind."""
        if self._twins.members:
            for twin in self._twins.others():
                twin.refresh()

    def after_step(self, hyper: Hyperparameters) -> None:
        if hyper.averaged or self._hyper.has_evaluation_weights:
            self.buffers.observe(hyper.decay if hyper.averaged else 0.0, self._engine.report)
            # Across a skip, one rank alone may have added the last term, by reading its state.
            if not self._gathers or self._engine.report.applied:
                self.after_change()

    def after_change(self) -> None:
        self.generation += 1
        if self._gathers:
            self._engine.synchronize()
            self._gathered_decay = decay = self._engine.state.owed_decay
            self._gathered = self._entries(is_idle=False, with_masters=decay != 1)
        if self._twins.members:
            for twin in self._twins.others():
                if twin.is_compiled:
                    twin.refresh()

    def twin_of(self, module: nn.Module) -> nn.Module:
        twin = Twin(module, self._engine.parameters, self)
        if self._strategy.sharding.is_sharded:
            self._gathers = True
            self.settle()
            self.after_change()
        self._twins.add(twin)
        return twin.module

    @torch.inference_mode(False)
    @torch.no_grad()
    def values(self) -> dict[Tensor, Tensor]:
        """By parameter and buffer. It waits for no other rank."""
        if not self._gathers:
            self.settle()
            return self._read(self._entries(is_idle=False))
        decay, self._gathered_decay = self._gathered_decay, 1.0
        for parameter, entry in self._gathered.items() if decay != 1 else ():
            if (average := entry.get("average")) is not None:
                weight = precise_copy(parameter.detach(), entry.pop("master", None))
                average.add_(weight.sub_(average).mul_(1 - decay))
        return self._read(self._gathered)

    @contextmanager
    def swapped_in(self, is_idle: bool) -> Iterator[None]:
        parameters = self._engine.parameters
        averages, unborn, shown = self._to_show(is_idle)
        lent = list(compress(averages.items(), map(is_, averages.values(), shown.values())))
        holders = storage_holders(map(_value, lent))
        keep_writes = partial(self._keep_writes, averages, unborn, list(map(version_of, averages)))
        outer = self._in_model
        try:
            self._in_model = averages
            with averaging.swapped(parameters, shown, keep_writes):
                yield
        finally:
            self._in_model = outer
            self._give_away(compress(lent, map(gt, storage_holders(map(_value, lent)), holders)))
            if unborn:
                self.start_from(unborn)

    @torch.inference_mode(False)
    @torch.no_grad()
    def start_from(self, values: dict[Tensor, Tensor]) -> None:
        """For tensors that have no average yet. A value that the user has changed becomes it."""
        state = self._engine.state
        for tensor in self._lacking({}):
            value = values.get(tensor)
            if value is None or _is_equal(tensor, value):
                continue
            if id(tensor) in self._engine.parameters.ids:
                state.give_average(tensor, value, is_first=not self._engine.progress.updates)
            else:
                self.buffers.give(tensor, value)
            self.generation += 1

    def _lacking(self, averages: dict[Tensor, Tensor]) -> list[Tensor]:
        """The tensors that the next update would give their first Polyak average."""
        if self._hyper.average is None:
            return []
        tensors = self._engine.parameters.tensors
        known = set(map(id, averages))
        lacking = [] if known.issuperset(map(id, tensors)) else tensors
        lacking = [p for p in lacking if p.requires_grad and not is_lazy(p)]
        return [x for x in (*lacking, *self.buffers.tensors()) if id(x) not in known]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_twins": Registry[Twin]()}

    @torch.inference_mode(False)
    @torch.no_grad()
    def _to_show(self, is_idle: bool) -> tuple[dict[Tensor, Tensor], ...]:
        """The averages, those of them that only stand in for one, and what the model is to hold."""
        self.settle()
        self.before_step()  # the twins too need the live weights, which are about to be hidden
        self._engine.state.settle_others()
        averaging.replace_inference_buffers(self._engine.parameters.layers)
        averages = self._read(self._entries(is_idle))
        unborn = {tensor: precise_copy(tensor.detach(), None) for tensor in self._lacking(averages)}
        averages |= unborn
        shown = averaging.as_dtypes_of(averages)
        # Buffers get copies, so that a pass in training mode does not reach the live ones.
        for layer in self._engine.parameters.layers:
            for _, buffer in averaging.saved_buffers(layer):
                shown[buffer] = shown.get(buffer, buffer).clone()
        return averages, unborn, shown

    def _keep_writes(
        self, averages: dict[Tensor, Tensor], unborn: dict[Tensor, Tensor], versions: list[int]
    ) -> None:
        """Writes to a copy reach the average too, as those of `update_bn` must."""
        # Entering the block counts as one write.
        writes = zip(averages.items(), map(sub, map(version_of, averages), versions), strict=True)
        ours = self._engine.parameters.ids
        written = {p: average for (p, average), count in writes if count != 1 and id(p) in ours}
        if changed := written | unborn | self.buffers.values():
            self._write_back(changed, written, averages)

    @torch.no_grad()
    def _write_back(
        self,
        changed: dict[Tensor, Tensor],
        written: dict[Tensor, Tensor],
        averages: dict[Tensor, Tensor],
    ) -> None:
        for tensor, stored in changed.items():
            if tensor in averages and tensor.device == stored.device:
                is_same = tensor == averaging.as_dtype_of(tensor, averages[tensor])
                if not is_same.all():
                    stored.copy_(torch.where(is_same, stored, tensor))
                    self.generation += 1
        if (sharding := self._strategy.sharding).is_sharded:  # the block had gathered copies
            for parameter, average in written.items():
                if (
                    own := self._engine.state.entries.get(parameter, {}).get("average")
                ) is not None:
                    own.copy_(sharding.local(parameter, average))
                    self._gathered.get(parameter, {})["average"] = average.clone()
                    self.generation += 1

    def _give_away(self, kept: Iterable[tuple[Tensor, Tensor]]) -> None:
        """What the user has kept, such as a `state_dict`, must not move with the next update."""
        for parameter, average in kept:
            entry = self._engine.state.entries.get(parameter, {})
            if entry.get("average") is average:
                with torch.inference_mode(False):
                    entry["average"] = average.clone()

    @torch.inference_mode(False)
    def _entries(self, is_idle: bool, with_masters: bool = False) -> Entries:
        keys = None if self._hyper.average is None else ["average", *["master"] * with_masters]
        return self._strategy.full_state(keys, is_idle)

    def _read(self, entries: Entries) -> dict[Tensor, Tensor]:
        is_polyak, found = self._hyper.average is not None, {}
        if not self._engine.progress.updates:
            entries = Entries({p: entry for p, entry in entries.items() if is_given(entry)})
        for reader in self._hyper.readers:
            evaluate = reader.algorithm.evaluation_weights
            for parameter in reader.group["params"]:
                entry = entries.get(parameter, {})
                if is_polyak and "average" in entry:
                    found[parameter] = entry["average"]
                elif not is_polyak and parameter in self._in_model:  # they would be evaluated twice
                    found[parameter] = self._in_model[parameter]
                elif not is_polyak and evaluate and "step" in entry:
                    weight = precise_copy(parameter.detach(), entry.get("master"))
                    found[parameter] = evaluate(weight, entry, reader.group)
        found |= self.buffers.values()
        return found | singular_vectors(self._engine.parameters.layers, found)


def _is_equal(tensor: Tensor, value: Tensor) -> bool:
    return torch.equal(*map(dtensor.local, (tensor, averaging.as_dtype_of(tensor, value))))
