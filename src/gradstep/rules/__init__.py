"""The mathematics: one family a file, and no device in sight."""

from typing import Any

from gradstep.optim.optimizer import Optimizer
from gradstep.rules.adagrad import Adagrad
from gradstep.rules.adam import Adam, Adamax, AdamW
from gradstep.rules.lion import Lion
from gradstep.rules.maxprop import MaxProp
from gradstep.rules.rmsprop import RMSprop, TFRMSprop
from gradstep.rules.sgd import SGD
from gradstep.rules.tf_adam import GlowAdam2, GlowAdamax, TFAdam

CLASSES: tuple[type[Optimizer], ...] = (
    *(SGD, Adam, AdamW, Adamax, RMSprop, Adagrad),
    *(Lion, MaxProp, TFAdam, TFRMSprop, GlowAdamax, GlowAdam2),
)


def optimizer(name: str, params: Any, *args: Any, **kwargs: Any) -> Optimizer:
    """Builds the optimizer that is called `name`, in any letter case."""
    for kind in CLASSES:
        if kind.__name__.lower() == str(name).lower():
            return kind(params, *args, **kwargs)
    names = ", ".join(kind.__name__ for kind in CLASSES)
    raise ValueError(f"there is no optimizer called {name!r}. The names are {names}.")
