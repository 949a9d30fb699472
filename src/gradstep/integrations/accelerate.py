"""The wrapper that `Accelerator.prepare` returns for a gradstep optimizer."""

from functools import cache, wraps
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from gradstep.optim.optimizer import Optimizer

# `backward` and `minimize` stay off the wrapper: they would go around Accelerate's accumulation.
_METHODS = "averaged", "averaged_model"


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's own wrapper sees only a `GradScaler`'s skips, and keeps what is set on it."""

    @property
    def step_was_skipped(self) -> bool:
        report = self.optimizer.report
        return bool(super().step_was_skipped or report.skipped or report.stale)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS or _is_property(name):
            return getattr(self.optimizer, name)
        raise AttributeError(f"Accelerate's wrapper has no {name}. The optimizer is its .optimizer")

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_property(name):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)


@cache
def install() -> None:
    """Accelerate offers no way to choose a wrapper. Those of other optimizers stay as they are."""
    initialise = AcceleratedOptimizer.__init__

    @wraps(initialise)
    def initialise_and_adapt(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if type(self) is AcceleratedOptimizer and isinstance(self.optimizer, Optimizer):
            self.__class__ = PreparedOptimizer

    AcceleratedOptimizer.__init__ = initialise_and_adapt


def _is_property(name: str) -> bool:
    return isinstance(getattr(Optimizer, name, None), property)
