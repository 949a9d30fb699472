"""`gs.Towers`: a copy of the model on each device, in one process."""

import weakref
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gradstep.distributed.device_replica import DeviceReplica
from gradstep.optim.optimizer import Optimizer
from gradstep.ranges import NOT_NEGATIVE
from gradstep.step import backward
from gradstep.step.accumulator import Overlap, ScaleFor, Source
from gradstep.step.gradients import Gradients, spreads_of
from gradstep.step.parameters import Parameters
from gradstep.step.state import Entries
from gradstep.step.strategy import Strategy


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
        self._copies = [DeviceReplica(model, device) for device in self.devices[1:]]
        self._model = model

    @property
    def models(self) -> list[nn.Module]:
        for mirror in self._copies:
            mirror.catch_up()
        return [self._model, *(mirror.copy for mirror in self._copies)]

    def replica(self, optimizer: Optimizer) -> Strategy:
        """Called by an optimizer, for its place among the towers."""
        return TowerReplica(self, optimizer)


class TowerReplica(Strategy):
    def __init__(self, towers: Towers, optimizer: Optimizer) -> None:
        self.replicas, self.count = towers, len(towers.devices)
        self._optimizer: Optimizer = weakref.proxy(optimizer)

    def source(self, roster: Parameters, must_scale: bool) -> "TowerSource":
        self._source = TowerSource(
            roster, self.replicas._copies, self._optimizer._rule.reads_spread
        )
        return self._source

    def check_private(self) -> None:
        raise ValueError("a private optimizer cannot use gs.Towers: use gs.AllReduce")

    def admit(self) -> None:
        self._source.copies()

    def publish(self) -> None:
        for mirror in self.replicas._copies:
            mirror.catch_up()

    def whole(self, entries: Entries, keys: Collection[str] | None = None) -> Entries:
        if keys is None and self._source.windows:
            self._source.refuse_kept("this rule needs each tower's own gradients")
        return entries

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer on gs.Towers cannot be copied or pickled: use its state_dict")


class TowerSource(Source):
    """Takes a loss for each tower, and keeps the sum of their gradients on the first."""

    def __init__(self, roster: Parameters, copies: list[DeviceReplica], reads_spread: bool) -> None:
        super().__init__(roster, must_scale=False)
        self._copies, self._reads_spread = copies, reads_spread and bool(copies)
        self.windows: dict[int, Gradients] = {}  # each tower's own sum, if the rule reads spreads

    def copies(self) -> list[list[Tensor]]:
        """The optimizer's parameters in each tower."""
        roster = self.roster
        return [roster.parameters, *(mirror.counterparts(roster) for mirror in self._copies)]

    def differentiate(
        self,
        loss: Any,
        weight: Any,
        count: bool,
        retain_graph: bool,
        scale_for: ScaleFor,
        overlap: Overlap | None = None,
    ) -> dict[int, Gradients]:
        copies = self.copies()
        counted = _pair_up(loss, weight, len(copies))
        if not counted:
            return {}
        scale, found = scale_for([loss for loss, _ in counted.values()]), {}
        self._own_kept()
        parameters, everywhere = copies[0], list(chain.from_iterable(copies))
        for tower, (loss, weight) in counted.items():
            # A loss may reach other towers too, as a contrastive one does, and share their graph.
            retain = retain_graph or tower != max(counted)
            tensors = backward.differentiate(
                backward.scaled(loss, scale), everywhere, retain, self.roster
            )
            unit, size = weight / (scale or 1), len(parameters)
            parts = [tensors[start : start + size] for start in range(0, len(tensors), size)]
            first, *others = (
                Gradients(parameters, part, unit, 0, scale)
                for part in parts
                if any(gradient is not None for gradient in part)
            )
            for other in others:
                first.add(other)
            first.examples, found[tower] = weight if count else 0, first
        return found

    def keep(self, new: dict[int, Gradients] | Gradients | None) -> None:
        if not isinstance(new, dict):  # from a checkpoint
            return super().keep(new)
        if self.kept is None:
            self.windows = {}
        super().keep(None)
        for tower, gradients in new.items():
            if self._reads_spread:
                empty = Gradients.empty_like(gradients)
                self.windows.setdefault(tower, empty).add(gradients)
            super().keep(gradients)

    def take(self) -> Gradients | None:
        if any(p.grad is not None for tower in self.copies()[1:] for p in tower) or (
            self._way != "backward" and self.supplied is None and self.any_grad()
        ):
            raise RuntimeError(
                "under gs.Towers, loss.backward() leaves gradients where no step finds them all. "
                "Pass the list of losses to opt.backward or opt.minimize."
            )
        found = super().take()
        if found is not None and found is self.kept and self.windows:
            found.spreads = spreads_of(found, list(self.windows.values()))
        return found

    def spend(self) -> None:
        super().spend()
        self.windows = {}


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
