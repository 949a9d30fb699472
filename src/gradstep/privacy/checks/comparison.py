"""Whether a batch's losses and clipped gradients are those of its examples alone, up to rounding.

Losses are the finer test. Gradients see what losses cannot: mixing behind a layer of zeros, or in
half precision.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradstep.extras import require
from gradstep.privacy.per_example.clipping import Bound


class Tolerance(NamedTuple):
    loss: float  # relative to the loss, the batch's median loss and `floor` together
    floor: float
    gradient: float  # relative to the root of the examples' squared norms


SINGLE, HALF = Tolerance(1e-4, 0.01, 0.02), Tolerance(0.05, 0.25, 0.12)
# Rounding can tip a ReLU or a router, which changes a few examples by much more.
_ONE_OUTLIER_IN = 16
_TIPPED_GRADIENT, _TIPPED_LOSS = 0.3, 0.1


@dataclass
class Outcome:
    """What one optimizer's backward calls made of one batch. Keys index parameters."""

    bound: Bound
    losses: list[float] = field(default_factory=list)
    norms: list[dict[int, float]] = field(default_factory=list)  # of each example's gradient
    gradient: dict[int, Tensor] = field(default_factory=dict)
    dropped: int = 0  # examples that count as zero
    shared: Counter[tuple[str, tuple[int, ...]]] = field(default_factory=Counter)  # kinds, shapes


class Reference:
    """What examples gave alone, by their places in the batch, and the clipped sum of some.

    As far as it can be, that sum is not kept, but subtracted from `remainder`.
    """

    def __init__(self, remainder: dict[int, Tensor]) -> None:
        self._remainder = remainder
        self._losses: dict[int, float] = {}
        self._norms: dict[int, dict[int, float]] = {}
        self._sum: dict[int, Tensor] = {}
        self._summed_norms: list[float] = []
        self._dropped = 0

    def add(self, place: int, alone: Outcome, to_sum: bool) -> None:
        """`alone` holds an unclipped gradient, which is used up."""
        norms = {i: _norm([gradient]) for i, gradient in alone.gradient.items()}
        self._losses[place], self._norms[place] = alone.losses[0], norms
        total, (clip, per_tensor, _) = math.hypot(*norms.values()), alone.bound
        if not math.isfinite(total + alone.losses[0]):
            self._dropped += 1
        elif to_sum:
            factors = {i: clip / max(norms[i] if per_tensor else total, clip) for i in norms}
            self._summed_norms.append(math.hypot(*(factors[i] * norms[i] for i in norms)))
            for i, gradient in alone.gradient.items():
                if i in self._remainder:
                    self._remainder[i].sub_(gradient, alpha=factors[i])
                else:
                    self._sum[i] = gradient.mul_(factors[i]).add_(self._sum.get(i, 0))
        alone.gradient.clear()

    def agrees(
        self, batch: Outcome, tolerance: Tolerance, order: Sequence[int] | None = None
    ) -> bool:
        """With an `order`, every example was run alone, and a few may be outliers."""
        finite = sorted(abs(x) for x in batch.losses if math.isfinite(x))
        typical = tolerance.floor + (finite[len(finite) // 2] if finite else 0)
        pairs = ((batch.losses[order[i] if order else i], x) for i, x in self._losses.items())
        differences = (
            abs(a - b) / (abs(b) + typical) if math.isfinite(a + b) else math.inf
            for a, b in pairs
            if math.isfinite(a) or math.isfinite(b)
        )
        outliers = [each for each in differences if each > tolerance.loss]
        if len(outliers) > (_allowed(len(order), tolerance) if order else 0):
            return False
        if tolerance is SINGLE and max(outliers, default=0) > _TIPPED_LOSS:
            return False
        keys = batch.gradient.keys() | self._sum.keys()
        error = _norm(batch.gradient.get(i, 0) - self._sum.get(i, 0) for i in keys)
        allowed = tolerance.gradient * math.hypot(*self._summed_norms) + 0.01 * batch.bound.clip
        if order:
            allowed += _TIPPED_GRADIENT * max(self._summed_norms, default=0)
        return error <= allowed

    def likeliest_order(self, batch: Outcome) -> list[int]:
        """Each example's place in a batch that was reordered, as by sorting it by length."""
        keys = sorted(set().union(*batch.norms))

        def features(losses: Iterable[float], norms: Iterable[dict[int, float]]) -> Tensor:
            rows = [[x, *(n.get(i, 0) for i in keys)] for x, n in zip(losses, norms, strict=True)]
            return torch.tensor(rows, dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0)

        alone = features(self._losses.values(), self._norms.values())
        scales = alone.abs().median(0).values
        scales = scales.clamp(min=1e-3 * scales.max() + 1e-30)  # some are mere rounding errors
        cost = torch.cdist(alone / scales, features(batch.losses, batch.norms) / scales, p=1)
        _, order = require("scipy.optimize", "privacy").linear_sum_assignment(cost)
        return list(map(int, order))

    def lost_more(self, batch: Outcome, tolerance: Tolerance) -> bool:
        """Whether examples that are finite alone counted as zero in the batch."""
        allowed = _allowed(len(batch.losses), tolerance) if tolerance is HALF else 0
        return batch.dropped > self._dropped + allowed


def _allowed(examples: int, tolerance: Tolerance) -> int:
    return max(examples // _ONE_OUTLIER_IN, tolerance is HALF)


def _norm(tensors: Iterable[Any]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(x)) for x in tensors))
