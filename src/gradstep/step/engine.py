"""The two passes from a final gradient to new weights, and everything that they change."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch

from gradstep.compat.internals import increment_versions
from gradstep.kernels.measurement import Measurement
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.progress import Progress
from gradstep.step.report import Report
from gradstep.step.state import Entries, State

# Is told of each step: its report, its learning rates, and its gradients if they are here.
Observer = Callable[[Report, Sequence[float], Gradients | None], None]


class Engine:
    """Owns the state, the counts and the loss scale. A parameter server's shard runs one too.

    On a GPU, the host does not learn during a step whether it is skipped. `synchronize` waits for
    the outcome, and then commits the step or rolls it back. Call it before reading anything here.
    """

    def __init__(self, state: State, progress: Progress) -> None:
        self.state, self.progress, self.parameters = state, progress, state.parameters
        self.report = Report((0, 0))
        self.learning_rates: Sequence[float] = ()  # of the last update
        self.observer: Observer | None = None
        self.pending: tuple[Sequence[float], bool] | None = None  # earlier rates; whether scaled

    def measure(self, gradients: Gradients | None, hyper: Hyperparameters) -> Measurement | None:
        """Pass 1: the norms of the gradients, which also show whether they are finite."""
        if gradients is None:
            return None
        state, present = self.state, list(map(is_not, gradients.tensors, repeat(None)))
        unscale = gradients.unscale()
        try:
            table = state.prepare(hyper, present, first=self.progress.updates == 0)
            table.set_scalars(hyper.scalars, unscale)
            state.bind(table, gradients, present)
            self._measured = table, present, unscale
            return table.measure()
        except BaseException:
            state.roll_back()
            raise

    def apply(
        self, gradients: Gradients | None, measurement: Measurement | None, hyper: Hyperparameters
    ) -> None:
        """Pass 2: clip, rule, master, cast and average. A skipped step writes nothing."""
        counts = self.progress.updates, self.progress.skips
        if gradients is None or measurement is None:
            self.report = Report(counts)
            return
        table, present, unscale = self._measured
        del self._measured
        # From here the step counts, so that an interrupt cannot make its gradient apply twice.
        gradients.consume()
        rows = self.parameters.names, self.state.sizes, present
        self.report = Report(counts, gradients.loss_scale or 1.0, measurement, unscale, rows)
        self.pending = self.learning_rates, gradients.loss_scale is not None
        self.learning_rates = hyper.learning_rates
        # Kernels write behind autograd's back, so graphs and casts of the old weights must go.
        increment_versions(compress(self.parameters.tensors, present))
        torch.clear_autocast_cache()
        table.update(measurement)
        if self.observer is not None:
            self.observer(self.report, hyper.learning_rates, gradients)
        if measurement.ready:
            self.synchronize()

    def synchronize(self) -> None:
        if self.pending is None:
            return
        applied = self.report.applied
        (earlier_rates, was_scaled), self.pending = self.pending, None
        self.progress.record(applied, was_scaled)
        if applied:
            self.state.commit()
        else:
            self.state.roll_back()
            self.learning_rates = earlier_rates
            self.progress.check(self.report)

    def loss_scale(self, holds_fp16: bool) -> float | None:
        """For a loss whose graph holds fp16 or does not. None means that it needs no scale."""
        scaler = self.progress.scaler
        if not (scaler.explicit or (scaler.automatic and holds_fp16)):
            return None
        self.synchronize()  # the last step may have moved the scale
        return scaler.scale

    def load_state_dict(self, entries: Entries, progress: dict[str, Any]) -> None:
        self.state.load(entries)
        self.progress.load_state_dict(progress)
        self.report, self.learning_rates = Report((self.progress.updates, self.progress.skips)), ()
