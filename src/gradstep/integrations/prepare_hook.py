"""Notices when Accelerate is about to wrap an optimizer, without importing Accelerate."""

import sys
from importlib import import_module
from typing import Any


class PrepareHook:
    """Stands as an optimizer's `_is_accelerate_prepared`, which `Accelerator.prepare` reads first.

    So the order in which a program imports the two packages does not matter.
    """

    def __get__(self, optimizer: Any, kind: type | None = None) -> bool:
        if optimizer is not None and "accelerate.optimizer" in sys.modules:
            import_module("gradstep.integrations.accelerate").install()
        return False
