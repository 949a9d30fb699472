"""Lightning, with gradstep's average, report and private training."""

from gradstep.integrations.lightning.callback import GradstepCallback

__all__ = ["GradstepCallback"]
