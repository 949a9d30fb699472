"""Where the clipped gradients of a lot add up."""

from collections import defaultdict

import torch
from torch import Tensor

from gradstep.kernels.element import working_dtype
from gradstep.step.gradients import Gradients


class Sums:
    """A window's sums, as views of flat tensors that take their noise in one sweep."""

    def __init__(self, trainable: list[Tensor | None]) -> None:
        self._description = _describe(trainable)
        self.was_released = False
        self.parameters = [p for p in trainable if p is not None]
        kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for i, parameter in enumerate(trainable):
            if parameter is not None:
                kinds[parameter.device, working_dtype(parameter.dtype)][i] = parameter
        self.flat: list[Tensor] = []
        self.by_index: dict[int, Tensor] = {}
        for (device, dtype), members in kinds.items():
            lengths = [-(-p.numel() // 16) * 16 for p in members.values()]  # even, and aligned
            self.flat.append(torch.zeros(sum(lengths), device=device, dtype=dtype))
            for (i, p), part in zip(members.items(), self.flat[-1].split(lengths), strict=True):
                self.by_index[i] = part[: p.numel()].view(p.shape)

    def serves(self, trainable: list[Tensor | None]) -> bool:
        return bool(self.flat) and _describe(trainable) == self._description

    def as_gradients(self, parameters: list[Tensor]) -> Gradients:
        return Gradients(parameters, list(map(self.by_index.get, range(len(parameters)))))


def _describe(trainable: list[Tensor | None]) -> list[object]:
    return [None if p is None else (id(p), p.shape, p.dtype, p.device) for p in trainable]
