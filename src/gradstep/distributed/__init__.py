"""Data parallelism. Each kind plugs into the step as a `gradstep.step.strategy.Strategy`.

Over ranks: `all_reduce` -> `overlap` -> `exchange` (a step's messages) -> `reducer` -> `buckets`.
In one process: `towers` -> `mirror`.
On Ray: `servers`.
"""

from gradstep.distributed.all_reduce.strategy import AllReduce
from gradstep.distributed.metrics import all_mean, all_sum
from gradstep.distributed.parameter_server.local_ray import local_ray
from gradstep.distributed.parameter_server.settings import ParameterServer
from gradstep.distributed.towers import Towers

__all__ = ["AllReduce", "ParameterServer", "Towers", "all_mean", "all_sum", "local_ray"]
