"""Data parallelism. Each kind plugs into the step as a `gradstep.replica.Replica`.

Over ranks: `all_reduce` -> `overlap` -> `exchange` (a step's messages) -> `convoy` -> `buckets`.
In one process: `towers` -> `mirror`.
On Ray: `servers`.
"""

from gradstep.replicas.all_reduce import AllReduce
from gradstep.replicas.metrics import all_mean, all_sum
from gradstep.replicas.servers.local_ray import local_ray
from gradstep.replicas.servers.parameter_server import ParameterServer
from gradstep.replicas.towers import Towers

__all__ = ["AllReduce", "ParameterServer", "Towers", "all_mean", "all_sum", "local_ray"]
