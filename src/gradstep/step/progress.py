"""What carries over from step to step beside the state: the counts, and the loss scale."""

import math
import sys
from typing import Any

from gradstep.ranges import NOT_NEGATIVE, POSITIVE, check_count
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.loss_scale import LossScaler
from gradstep.step.report import Report
from gradstep.step.spikes import RecentNorms
from gradstep.step.warning import warn_at_users_line

COUNTS = ("updates", "skips", "skips_in_a_row", "good_steps", "bad_steps")
_LARGEST = sys.float_info.max
_NAMES_SHOWN = 10
_RECENT, _TOO_MANY = 100, 20  # so many skips among the recent steps get a warning


class Progress:
    def __init__(self, scaler: LossScaler, max_skips: int) -> None:
        self.scaler, self.max_skips = scaler, check_count("max_skips", max_skips)
        self.updates = self.skips = self.skips_in_a_row = 0
        self._recent = 0  # a bit for each recent step, set for a skip that no loss scale explains
        self._has_warned = self._should_warn = self._skips_spikes = False
        self.recent_norms = RecentNorms()

    def limit(self, hyper: Hyperparameters, unscale: float) -> float:
        """The largest norm to apply, of a gradient that is still scaled."""
        limit, self._skips_spikes = hyper.largest_norm, hyper.skip_spikes is not None
        if hyper.skip_spikes is not None:
            limit = min(limit, self.recent_norms.threshold(hyper.skip_spikes))
        return _LARGEST if limit == _LARGEST else min(limit / unscale, _LARGEST)

    def record(self, report: Report, was_scaled: bool) -> bool:
        """Counts a step, unless that has been done. Returns whether it was applied."""
        applied = report.applied
        if self.updates + self.skips == report.number:
            return applied
        self.updates, self.skips = self.updates + applied, self.skips + (not applied)
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1
        was_scaled = was_scaled and (applied or not report.spike)  # which is not the scale's fault
        if self._skips_spikes and (applied or report.spike):
            self.recent_norms.norms.append(report.grad_norm)
        if self._recent or not applied:
            self._note(not applied and not (was_scaled and self.scaler.can_back_off))
        if was_scaled:
            self.scaler.adapt(applied)
        return applied

    def _note(self, is_lost: bool) -> None:
        """There is one warning for each bad stretch."""
        self._recent = (self._recent << 1 | is_lost) % (1 << _RECENT)
        self._should_warn = self._recent.bit_count() >= _TOO_MANY and not self._has_warned
        self._has_warned = bool(self._recent) and (self._has_warned or self._should_warn)

    def check(self, report: Report) -> None:
        """After a skip. Raises at `max_skips` in a row, and warns if there are many lately."""
        if self.skips_in_a_row >= self.max_skips:
            raise RuntimeError(f"{self.skips_in_a_row} steps in a row were skipped, {_why(report)}")
        if self._should_warn:
            steps = min(_RECENT, self.updates + self.skips)
            warn_at_users_line(
                f"{self._recent.bit_count()} of the last {steps} steps were skipped, {_why(report)}"
            )

    def state_dict(self) -> dict[str, Any]:
        scaler = self.scaler
        counts = self.updates, self.skips, self.skips_in_a_row, scaler.good_steps, scaler.bad_steps
        return dict(zip(COUNTS, counts, strict=True), loss_scale=scaler.policy and scaler.scale)

    @staticmethod
    def check_saved(saved: dict[str, Any]) -> None:
        for key in COUNTS:
            if type(saved[key]) is not int or saved[key] < 0:
                raise ValueError(f"the state is damaged: {key} is {saved[key]!r}")
        if saved["loss_scale"] is not None:
            POSITIVE.check("the saved loss_scale", saved["loss_scale"])
        for norm in saved.get("recent_norms", ()):
            NOT_NEGATIVE.check("each of the saved recent_norms", 0 if norm is None else norm)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates, self.skips, self.skips_in_a_row, good, bad = map(saved.__getitem__, COUNTS)
        self._recent, self._has_warned, self._should_warn = 0, False, False
        self.recent_norms = RecentNorms(saved.get("recent_norms", ()))
        if saved["loss_scale"] is not None:
            self.scaler.restart(saved["loss_scale"], good, bad)


def _why(report: Report) -> str:
    if report.spike:
        name = max(report.tensors, key=lambda name: report.tensors[name].norm)
        return (
            f"the last because its gradient's norm of {report.grad_norm:.3g} was too large, "
            f"most of all in {name}. Pass clip_norm, or raise skip_spikes if you have set it."
        )
    names = [name for name, tensor in report.tensors.items() if not math.isfinite(tensor.norm)]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return (
        f"the last at loss scale {report.loss_scale:g}, because these gradients are not finite: "
        f"{', '.join(names[:_NAMES_SHOWN])}{more}. Look for a NaN or an overflow in the data, "
        "the weights or the forward pass, or lower a fixed loss_scale."
    )
