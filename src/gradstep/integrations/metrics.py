"""What a framework's loggers and its user are told."""

import warnings

from gradstep.optim.optimizer import Optimizer
from gradstep.privacy import Privacy


def step_metrics(optimizer: Optimizer, tensors: bool, prefix: str = "gradstep") -> dict[str, float]:
    return {f"{prefix}/{key}": x for key, x in optimizer.report.as_dict(tensors).items()}


def privacy_metrics(privacy: Privacy | None, prefix: str = "gradstep") -> dict[str, float]:
    """Only a budget names a delta. Accounting is too slow to be done at every step."""
    if privacy is None or privacy.budget is None:
        return {}
    return {f"{prefix}/epsilon": privacy.epsilon(delta=privacy.budget[1])}


def must_stop(privacy: Privacy | None, step: int, planned_steps: float) -> bool:
    """An orderly end saves the last checkpoint, which the next step's error would not."""
    if privacy is None or step >= planned_steps or not privacy.is_spent:
        return False
    warnings.warn(
        f"training stops after step {step}, because one more would pass the privacy budget "
        f"(epsilon, delta) = {privacy.budget}",
        stacklevel=2,
    )
    return True
