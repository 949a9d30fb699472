"""Everything between the loss and the new weights, as one fused step."""

from gradstep import ops, privacy, schedules
from gradstep.distributed import AllReduce, ParameterServer, Towers, all_mean, all_sum, local_ray
from gradstep.integrations.tensorboard import TensorBoard
from gradstep.optim.optimizer import Optimizer, minimize
from gradstep.optim.selection import Selection, select
from gradstep.privacy import Privacy
from gradstep.rules import optimizer
from gradstep.rules.adagrad import Adagrad
from gradstep.rules.adam import Adam, Adamax, AdamW
from gradstep.rules.lion import Lion
from gradstep.rules.maxprop import MaxProp
from gradstep.rules.rmsprop import RMSprop, TFRMSprop
from gradstep.rules.sgd import SGD
from gradstep.rules.tf_adam import GlowAdam2, GlowAdamax, TFAdam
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
