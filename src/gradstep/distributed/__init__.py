"""Data parallelism. Each kind of replicas plugs into the step as a `Strategy`.

`all_reduce/` runs over ranks, `towers/` in one process, and `parameter_server/` on Ray.
"""

from gradstep.distributed.all_reduce.strategy import AllReduce
from gradstep.distributed.metrics import all_mean, all_sum
from gradstep.distributed.parameter_server.local_ray import local_ray
from gradstep.distributed.parameter_server.settings import ParameterServer
from gradstep.distributed.towers.strategy import Towers

__all__ = ["AllReduce", "ParameterServer", "Towers", "all_mean", "all_sum", "local_ray"]
