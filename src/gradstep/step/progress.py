"""What carries over from step to step beside the state: the counts, and the loss scale."""

import math
from typing import Any

from gradstep.ranges import POSITIVE, check_count
from gradstep.step.loss_scale import LossScaler
from gradstep.step.report import Report

COUNTS = ("updates", "skips", "skips_in_a_row", "good_steps", "bad_steps")
_NAMES_SHOWN = 10


class Progress:
    def __init__(self, scaler: LossScaler, max_skips: int) -> None:
        self.scaler, self.max_skips = scaler, check_count("max_skips", max_skips)
        self.updates = self.skips = self.skips_in_a_row = 0

    def record(self, applied: bool, was_scaled: bool) -> None:
        self.updates, self.skips = self.updates + applied, self.skips + (not applied)
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1
        if was_scaled:
            self.scaler.adapt(applied)

    def check(self, report: Report) -> None:
        """After `max_skips` consecutive skipped steps, raises and names the bad gradients."""
        if self.skips_in_a_row < self.max_skips:
            return
        names = [name for name, tensor in report.tensors.items() if not math.isfinite(tensor.norm)]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise RuntimeError(
            f"{self.skips_in_a_row} steps in a row were skipped, the last at loss scale "
            f"{report.loss_scale:g}, because these gradients are not finite: "
            f"{', '.join(names[:_NAMES_SHOWN])}{more}. Look for a NaN or an overflow in the data, "
            "the weights or the forward pass, or lower a fixed loss_scale."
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

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates, self.skips, self.skips_in_a_row, good, bad = map(saved.__getitem__, COUNTS)
        if saved["loss_scale"] is not None:
            self.scaler.restart(saved["loss_scale"], good, bad)
