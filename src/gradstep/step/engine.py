"""The two passes from a final gradient to new weights, and everything that they change."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not
from threading import RLock
from typing import Any, NamedTuple
from weakref import WeakMethod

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


class _Pending(NamedTuple):
    """A step whose outcome has yet to be recorded."""

    earlier_rates: Sequence[float]
    was_scaled: bool
    decay: float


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
        self.pending: _Pending | None = None
        self.lock = RLock()  # held while state changes, since another thread may read the average

    def measure(self, gradients: Gradients | None, hyper: Hyperparameters) -> Measurement | None:
        """Pass 1: the norms of the gradients, which also show whether they are finite."""
        if gradients is None:
            return None
        state, present = self.state, list(map(is_not, gradients.tensors, repeat(None)))
        if not hyper.averaged:
            state.settle_average()
        unscale = gradients.unscale()
        layout = state.prepare(hyper, gradients.tensors, present, self.progress.updates == 0)
        limit = self.progress.limit(hyper, unscale)
        layout.table.set_scalars(hyper.scalars, state.owed_decay, unscale, limit)
        layout.bind(gradients, present)
        layout.counters.advance()
        self._measured = layout, present, unscale
        return layout.table.measure()

    def apply(
        self, gradients: Gradients | None, measurement: Measurement | None, hyper: Hyperparameters
    ) -> None:
        """Pass 2: average, clip, rule, master and cast. A skipped step writes nothing."""
        counts = self.progress.updates, self.progress.skips
        if gradients is None or measurement is None:
            self.report = Report(counts, rates=hyper.learning_rates)
            return
        layout, present, unscale = self._measured
        del self._measured
        gradients.consume()  # now, so that an interrupt cannot make it apply twice
        rows = self.parameters.names, layout.sizes, present
        scale, rates = gradients.loss_scale, hyper.learning_rates
        report = Report(counts, scale or 1.0, measurement, unscale, rows, rates)
        pending = _Pending(self.learning_rates, scale is not None, hyper.decay)
        # Kernels write behind autograd's back, so graphs and casts of the old weights must go.
        increment_versions(compress(self.parameters.tensors, present))
        torch.clear_autocast_cache()
        # The step counts from the moment that it begins to write.
        begun = {"report": report, "pending": pending, "learning_rates": rates}
        layout.table.update(measurement.norm, partial(vars(self).update, begun))
        if self.observer is not None:
            self.observer(report, rates, gradients)
        if measurement.ready:
            self.synchronize()
        elif hyper.averaged:
            self.state.synchronize = WeakMethod(self.synchronize)

    def cancel(self) -> None:
        """After an error or an interrupt in a step. One that had begun to write stands."""
        if self.pending is None:
            self.state.roll_back()

    def synchronize(self) -> None:
        """If it is interrupted, the next call does the rest."""
        with self.lock:
            if self.pending is not None:
                self._conclude(self.pending)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, lock=RLock())

    def _conclude(self, pending: _Pending) -> None:
        report = self.report
        if applied := self.progress.record(report, pending.was_scaled):
            self.state.commit()
            self.state.owed_decay = pending.decay
        else:
            self.state.roll_back()
            self.learning_rates = pending.earlier_rates
        self.pending = self.state.synchronize = None
        if not applied:
            self.progress.check(report)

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
