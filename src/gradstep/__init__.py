"""Everything between the loss and the new weights, as one fused step."""

from gradstep import ops, privacy, schedules
from gradstep.distributed import AllReduce, ParameterServer, Towers, all_mean, all_sum, local_ray
from gradstep.integrations.tensorboard import TensorBoard
from gradstep.optim.optimizer import Optimizer, minimize
from gradstep.optim.selection import Selection, select
from gradstep.optimizers import (
    SGD,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    GlowAdam2,
    GlowAdamax,
    Lion,
    MaxProp,
    RMSprop,
    TFAdam,
    TFRMSprop,
    optimizer,
)
from gradstep.privacy import Privacy
from gradstep.step.loss_scale import DynamicScale
from gradstep.step.report import Report, TensorReport
from gradstep.step.running_statistics import hold_statistics

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "AllReduce",
    "DynamicScale",
    "GlowAdam2",
    "GlowAdamax",
    "Lion",
    "MaxProp",
    "Optimizer",
    "ParameterServer",
    "Privacy",
    "RMSprop",
    "Report",
    "Selection",
    "TFAdam",
    "TFRMSprop",
    "TensorBoard",
    "TensorReport",
    "Towers",
    "all_mean",
    "all_sum",
    "hold_statistics",
    "local_ray",
    "minimize",
    "ops",
    "optimizer",
    "privacy",
    "schedules",
    "select",
]
