"""Everything between the loss and the new weights, as one fused step."""

from gradstep import ops, privacy, schedules
from gradstep.distributed import AllReduce, ParameterServer, Towers, all_mean, all_sum, local_ray
from gradstep.integrations.tensorboard import TensorBoard
from gradstep.optim.checkpoint.export import load_average
from gradstep.optim.optimizer import Optimizer, minimize, optimizer
from gradstep.optim.selection import Selection, select
from gradstep.optimizers.adam import Adam, Adamax, AdamW, NAdam, RAdam, SparseAdam
from gradstep.optimizers.classic import SGD, Adadelta, Adafactor, Adagrad, RMSprop
from gradstep.optimizers.modern import LAMB, SOAP, Lion, ScheduleFreeAdamW
from gradstep.optimizers.muon import Muon, MuonAdamW
from gradstep.optimizers.options import Options
from gradstep.optimizers.ports import GlowAdam2, GlowAdamax, MaxProp, TFAdam, TFRMSprop
from gradstep.privacy import Privacy
from gradstep.step.loss_scale import DynamicScale
from gradstep.step.report import Report, TensorReport
from gradstep.step.running_statistics import hold_statistics

__version__ = "0.1.0"

__all__ = [
    "LAMB",
    "SGD",
    "SOAP",
    "Adadelta",
    "Adafactor",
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
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Optimizer",
    "Options",
    "ParameterServer",
    "Privacy",
    "RAdam",
    "RMSprop",
    "Report",
    "ScheduleFreeAdamW",
    "Selection",
    "SparseAdam",
    "TFAdam",
    "TFRMSprop",
    "TensorBoard",
    "TensorReport",
    "Towers",
    "all_mean",
    "all_sum",
    "hold_statistics",
    "load_average",
    "local_ray",
    "minimize",
    "ops",
    "optimizer",
    "privacy",
    "schedules",
    "select",
]
