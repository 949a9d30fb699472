"""The counts of applied and skipped steps."""

import math

from gradstep.ranges import check_count
from gradstep.step.report import Report

_NAMES_SHOWN = 10


class Progress:
    def __init__(self, max_skips: int) -> None:
        self.max_skips = check_count("max_skips", max_skips)
        self.updates = self.skips = self.skips_in_a_row = 0

    def count(self, applied: bool) -> None:
        self.updates, self.skips = self.updates + applied, self.skips + (not applied)
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1

    def check(self, report: Report) -> None:
        """Raises once so many steps in a row were skipped that training has plainly stopped."""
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
