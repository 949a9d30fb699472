"""A copy of a model that follows the original."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gradstep.interop import untraced
from gradstep.roster import Roster


class Mirror:
    """Whenever a module of the copy is called from outside, it first takes its original's values.

    So a load, a clamp through `.data`, `eval()` or a frozen layer needs no word to the copies.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        for name, parameter in model.named_parameters():
            if is_lazy(parameter):
                raise ValueError(f"{name} has no values yet: run the model once before copying it")
        self.copy = copy.deepcopy(model).to(device)
        self.copy.zero_grad()
        self._originals = dict(zip(self.copy.modules(), model.modules(), strict=True))
        pairs = zip(model.parameters(), self.copy.parameters(), strict=True)
        self._counterparts: dict[Tensor, Tensor] = dict(pairs)
        self._seen = self._marks()
        self._depths: dict[int, int] = {}  # of calls, by thread
        for module in self.copy.modules():
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def counterparts(self, roster: Roster) -> list[Tensor]:
        found = []
        for name, parameter in zip(roster.names, roster.parameters, strict=True):
            if (counterpart := self._counterparts.get(parameter)) is None:
                raise ValueError(
                    f"{name} was not in the model that gs.Towers copied. Build the optimizer on "
                    "that model, and the towers after any change to its layers."
                )
            if counterpart.requires_grad != parameter.requires_grad:
                counterpart.requires_grad_(parameter.requires_grad)
            found.append(counterpart)
        return found

    @torch.no_grad()
    def take_weights(self, parameters: Sequence[Tensor]) -> None:
        """After a step. This write is one that autograd sees, so a stale graph raises."""
        written = [p for p in parameters if self._seen[p][0] != p._version]
        if written:
            torch._foreach_copy_([self._counterparts[p] for p in written], written)
            self._seen.update((p, (p._version, self._seen[p][1])) for p in written)

    def catch_up(self) -> None:
        """For code that reads a copy's weights without calling a module."""
        if (marks := self._marks()) != self._seen:
            self._refresh(self.copy)
            self._seen = marks

    def _marks(self) -> dict[Tensor, tuple[int, bool]]:
        return {p: (p._version, p.requires_grad) for p in self._counterparts}

    @untraced
    def _enter(self, module: nn.Module, arguments: Any) -> None:
        thread = threading.get_ident()
        self._depths[thread] = depth = self._depths.get(thread, 0) + 1
        if depth == 1:
            self._refresh(module)

    @untraced
    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> None:
        thread = threading.get_ident()
        if (depth := self._depths.pop(thread, 1) - 1) > 0:
            self._depths[thread] = depth

    def _refresh(self, root: nn.Module) -> None:
        targets, sources = [], []
        for module in root.modules():
            original = self._originals[module]
            if module.training != original.training:
                module.training = original.training
            for name, source in (*original._parameters.items(), *original._buffers.items()):
                if source is None:
                    continue
                target = getattr(module, name, None)
                if target is None or (target.shape, target.dtype) != (source.shape, source.dtype):
                    raise RuntimeError(
                        f"the {name} of a {type(module).__name__} changed its shape or dtype after "
                        "gs.Towers copied the model. Build the towers afterwards."
                    )
                if source.is_leaf and target.requires_grad != source.requires_grad:
                    target.requires_grad_(source.requires_grad)
                # Through .data, an earlier forward pass of this step keeps its graph.
                targets.append(target.data)
                sources.append(source.data)
        if targets:
            torch._foreach_copy_(targets, sources)
