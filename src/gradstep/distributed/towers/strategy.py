"""`gs.Towers`: a copy of the model on each device, in one process."""

from collections.abc import Callable, Sequence
from itertools import chain, cycle
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.distributed.spread import spreads_of
from gradstep.distributed.towers.device_replica import DeviceReplica
from gradstep.keywords import suggests_keywords
from gradstep.ranges import NOT_NEGATIVE
from gradstep.step import backward
from gradstep.step.accumulator import PER_REPLICA, Accumulator
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.graph import Surveyor
from gradstep.step.sharding import Sharding
from gradstep.step.source import Backward, GradientSource
from gradstep.step.strategy import Capability, NamedRule, Strategy


@suggests_keywords
class Towers:
    """`models[0]` is `model`, moved to the first device. The others are copies that mirror it.

    Build optimizers on `model`, and give them a list with one loss for each of `models`.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device | str | int]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Towers takes a torch.nn.Module, not a {type(model).__name__}")
        if isinstance(devices, str | torch.device | int) or not len(devices):
            raise ValueError(f"devices must be a list of one or more devices, not {devices!r}")
        self.devices = list(map(torch.device, devices))
        model.to(self.devices[0])
        first = torch.empty(0, device=self.devices[0]).device  # with its index
        self._copies = [DeviceReplica(model, (first, device)) for device in self.devices[1:]]
        self._model = model

    @property
    def models(self) -> list[nn.Module]:
        """The model and its copies, one for each of `devices`."""
        for replica in self._copies:
            replica.catch_up()
        return [self._model, *(replica.copy for replica in self._copies)]

    def strategy(self) -> Strategy:
        """Called by an optimizer, for its place among the towers."""
        return _OnTowers(self, self._copies)

    def __repr__(self) -> str:
        return f"Towers({type(self._model).__name__}, {list(map(str, self.devices))})"


class _OnTowers(Strategy):
    def __init__(self, towers: Towers, copies: list[DeviceReplica]) -> None:
        self.replicas, self._copies, self.sharding = towers, copies, Sharding(len(towers.devices))
        self.cannot = {Capability.PRIVACY: "use gs.Towers: use gs.AllReduce"}

    def setup(self, engine: Engine, rules: Sequence[NamedRule]) -> None:
        super().setup(engine, rules)
        for replica in self._copies:
            replica.counterparts(engine.parameters)
        if self._keeps_apart():
            reason = "be saved, since its rule needs each tower's own gradients"
            self.cannot = {**self.cannot, Capability.SAVED_GRADIENTS: reason}

    def source(self) -> GradientSource:
        return _TowerSource(self.engine, self._copies, self._keeps_apart)

    def _keeps_apart(self) -> bool:
        """Whether a rule reads the towers' spread. A later group may bring one."""
        return bool(self._copies) and any(each.spec.rule.reads_spread for each in self.rules)

    def sync(self) -> None:
        for replica in self._copies:
            replica.after_step()

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer on gs.Towers cannot be copied or pickled: use its state_dict")


class _TowerSource(Accumulator):
    """Takes a loss for each tower, and accumulates their gradients on the first."""

    def __init__(
        self, engine: Engine, copies: list[DeviceReplica], keeps_apart: Callable[[], bool]
    ) -> None:
        super().__init__(engine, PER_REPLICA if copies else None)
        self._copies, self._keeps_apart = copies, keeps_apart
        self._surveyors = [Surveyor(engine.state.backend) for _ in range(1 + len(copies))]
        self._sums: dict[int, Gradients] = {}  # each tower's own, if a rule reads their spread
        self._towers: list[int] = []  # of the terms that are about to be added

    def differentiate(self, call: Backward) -> Sequence[Gradients]:
        parameters, others = self.parameters.tensors, self._on_other_towers()
        counted = _pair_up(
            call.loss, 1 if call.weight is None else call.weight, 1 + len(self._copies)
        )
        find_fp16 = self.engine.progress.scaler.automatic
        everywhere, size, terms = parameters + others, len(parameters), []
        ids = frozenset(map(id, everywhere))
        graphs = {i: self._surveyors[i].survey(x, find_fp16, ids) for i, (x, _) in counted.items()}
        scale = self.engine.loss_scale(any(graph.holds_fp16 for graph in graphs.values()))
        for tower, (loss, weight) in counted.items():
            # A loss may reach other towers too, as a contrastive one does, and share their graph.
            retain = call.retain_graph or tower != max(counted)
            if not (graphs[tower].leaves or graphs[tower].custom):
                backward.refuse_unreached(self.parameters)
            tensors = backward.differentiate(loss, scale, graphs[tower], everywhere, retain)
            tensors = _unless_frozen(tensors, parameters)  # a copy hears of that only when called
            parts = [tensors[start : start + size] for start in range(0, len(tensors), size)]
            if not (parts := list(filter(backward.any_tensor, parts))):
                backward.refuse_unreached(self.parameters)
            first, *rest = (
                Gradients(parameters, x, weight / (scale or 1), 0, scale) for x in parts
            )
            for other in rest:
                first.add(other)
            first.examples = 0 if call.counts is not None and not call.counts else weight
            first.is_from_python = graphs[tower].runs_python
            terms.append(first)
        self._towers = list(counted)
        for replica in self._copies:
            replica.after_backward()
        return terms

    def add(self, new: Gradients) -> None:
        if self.window.gradients is None:
            self._sums = {}
        if self._towers and self._keeps_apart():
            self._sums.setdefault(self._towers.pop(0), Gradients.empty_like(new)).add(new)
        super().add(new)

    def finalize(self) -> Gradients | None:
        self._on_other_towers()
        gradients = super().finalize()
        if gradients is None:
            return None
        if gradients.is_raw:
            raise RuntimeError(_BY_TORCH)
        gradients.tensors = _unless_frozen(gradients.tensors, self.parameters.tensors)
        if not backward.any_tensor(gradients.tensors):
            self.clear()
            return None
        if self._sums:
            gradients.spreads = spreads_of(gradients, list(self._sums.values()))
        return gradients

    def clear(self) -> None:
        super().clear()
        self._sums = {}

    def _on_other_towers(self) -> list[Tensor]:
        tensors = list(chain.from_iterable(x.counterparts(self.parameters) for x in self._copies))
        if backward.any_tensor(map(backward.grad_of, tensors)):
            raise RuntimeError(_BY_TORCH)
        return tensors


_BY_TORCH = (
    "under gs.Towers, loss.backward() leaves gradients where no step finds them all. Pass the list "
    "of losses to opt.backward or opt.minimize."
)


def _unless_frozen(gradients: list[Tensor | None], parameters: list[Tensor]) -> list[Tensor | None]:
    """`gradients` are those of one tower, or of one after the other."""
    if all(map(backward.requires_grad, parameters)):
        return gradients
    return [x if p.requires_grad else None for x, p in zip(gradients, cycle(parameters))]


def _pair_up(losses: Any, weight: Any, towers: int) -> dict[int, tuple[Tensor, float]]:
    """The loss and weight of each tower that has something to add."""
    if isinstance(losses, Tensor) and towers == 1:
        losses = [losses]
    if not isinstance(losses, list | tuple) or len(losses) != towers:
        given = f"a list of {len(losses)}" if isinstance(losses, list | tuple) else "a single one"
        raise ValueError(
            f"{towers} towers take a list of {towers} losses, not {given}. Give None for a tower "
            "that has no examples."
        )
    weights = weight if isinstance(weight, list | tuple) else [weight] * towers
    if len(weights) != towers:
        raise ValueError(f"{towers} towers take one weight or {towers}, not {len(weights)}")
    weights = [NOT_NEGATIVE.check("weight", each) for each in weights]
    return {
        tower: (backward.check_loss(loss), weights[tower])
        for tower, loss in enumerate(losses)
        if loss is not None and weights[tower]
    }
