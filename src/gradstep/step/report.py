"""What a step did."""

import math
from collections.abc import Sequence
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from gradstep.kernels.measurement import Measurement


class TensorReport(NamedTuple):
    """Of one gradient, unscaled and before clipping."""

    norm: float
    mean_abs: float
    max_abs: float


class Report:
    """The outcome of one step, in plain Python values. Later steps do not change it.

    On a GPU, the first read of anything but `loss_scale` waits for the step to finish.
    """

    __slots__ = (
        "_counts",
        "_measurement",
        "_rates",
        "_rows",
        "_scale",
        "_stale",
        "_tensors",
        "_unscale",
    )

    def __init__(
        self,
        counts: tuple[int, int],
        loss_scale: float = 1.0,
        measurement: Measurement | None = None,
        unscale: float = 1.0,
        rows: tuple[Sequence[str], Sequence[int], Sequence[bool]] = ((), (), ()),
        rates: Sequence[float] = (),
        stale: bool = False,
    ) -> None:
        """`counts` are the updates and skips before the step; `rows`, names, sizes and presence."""
        self._counts, self._scale, self._stale = counts, loss_scale, stale
        self._measurement, self._unscale, self._rows = measurement, unscale, rows
        self._rates = rates
        self._tensors: dict[str, TensorReport] | None = None

    @property
    def applied(self) -> bool:
        """False if the step was skipped, or found no gradient."""
        return self._measurement is not None and self._measurement.is_accepted()

    @property
    def skipped(self) -> bool:
        """Whether the step had a gradient, and refused it as not finite or as a spike."""
        return self._measurement is not None and not self.applied

    @property
    def spike(self) -> bool:
        """Whether the step was skipped because its gradient, though finite, was too large."""
        return self.skipped and math.isfinite(self.grad_norm)

    @property
    def stale(self) -> bool:
        """Whether a parameter server dropped the gradient, because it came too late."""
        return self._stale

    @property
    def updates(self) -> int:
        """The number of applied steps so far, this one included."""
        return self._counts[0] + self.applied

    @property
    def updates_if_applied(self) -> int:
        """Unlike `updates`, it never waits for a GPU."""
        return self._counts[0] + 1

    @property
    def number(self) -> int:
        """The updates and skips so far, if this step had a gradient. It never waits for a GPU."""
        return self._counts[0] + self._counts[1] + 1

    @property
    def skips(self) -> int:
        """The number of steps so far that were skipped, for a gradient not finite or a spike."""
        return self._counts[1] + self.skipped

    @property
    def grad_norm(self) -> float:
        """The global norm, unscaled and before clipping."""
        return 0.0 if self._measurement is None else self._measurement.read_norm() * self._unscale

    @property
    def loss_scale(self) -> float:
        """The scale under which the gradients were taken; 1 if there was none."""
        return self._scale

    @property
    def tensors(self) -> dict[str, TensorReport]:
        """By name, for each parameter that had a gradient."""
        if self._measurement is None:
            return {}
        if self._tensors is None:
            names, sizes, present = self._rows
            statistics = self._measurement.read_statistics() * self._unscale
            _, totals, maxima = statistics.T
            totals /= np.maximum(sizes, 1)
            np.copyto(maxima, totals, where=np.isnan(totals))  # a kernel's maximum may miss a NaN
            # As `TensorReport._make` does, without its frame of Python for each tensor.
            reports = map(tuple.__new__, repeat(TensorReport), statistics.tolist())
            self._tensors = dict(compress(zip(names, reports, strict=True), present))
        return self._tensors

    def as_dict(self, tensors: bool = False) -> dict[str, float]:
        """The report as flat, plain numbers, for any logger.

        The keys are `lr`, `grad_norm`, `loss_scale`, `updates` and `skips`, and the flags
        `applied`, `spike` and `stale` as 0 or 1. `lr` is the learning rate that this step used for
        the first parameter group. The other groups follow as `lr/group_1` and so on.

        Args:
            tensors: Adds `grad_norm/<name>` for each parameter that had a gradient.

        Example:
            >>> import torch
            >>> import gradstep as gs
            >>> model = torch.nn.Linear(4, 1)
            >>> opt = gs.SGD(model, lr=0.1)
            >>> opt.minimize(model(torch.ones(4)).sum()).as_dict()["lr"]
            0.1
        """
        numbers = {f"lr/group_{i}" if i else "lr": float(x) for i, x in enumerate(self._rates)}
        numbers |= {name: float(getattr(self, name)) for name in ("grad_norm", "loss_scale")}
        counts = "updates", "skips", "applied", "spike", "stale"
        numbers |= {name: int(getattr(self, name)) for name in counts}
        if tensors:
            numbers |= {f"grad_norm/{name}": each.norm for name, each in self.tensors.items()}
        return numbers

    def __repr__(self) -> str:
        names: tuple[str, ...] = "applied", "updates", "skips", "grad_norm", "loss_scale"
        names += (*["stale"] * self._stale, *["spike"] * self.spike)
        return f"Report({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
