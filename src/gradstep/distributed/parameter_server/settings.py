"""`gs.ParameterServer`: the settings that workers share, and the name under which they meet."""

import weakref
from typing import Any

from gradstep.distributed.parameter_server.connection import Connection, end_servers
from gradstep.distributed.parameter_server.messages import Terms
from gradstep.distributed.parameter_server.worker import Worker
from gradstep.distributed.towers.strategy import Towers
from gradstep.keywords import suggests_keywords
from gradstep.ranges import POSITIVE, check_count
from gradstep.step.strategy import Strategy


@suggests_keywords
class ParameterServer:
    """Ray actors hold the weights and take the steps. Workers send gradients and load weights.

    Every worker builds one with the same arguments, and then the same optimizers in the same
    order. The first to do so starts the servers, from its own weights.

    Args:
        name: Under which workers find the servers, anywhere in the Ray cluster.
        workers: How many there are.
        aggregate: An update is the weighted mean of the first so many fresh gradients. The default
            is `workers`. Fewer leave backups, and more have each worker give several.
        servers: The number of actors, to which tensors are dealt by size. Those on one
            machine divide its cores among them.
        asynchronous: Applies each gradient as it arrives, however old.
        towers: This worker's `gs.Towers`, if it spreads its batches over several devices.
        timeout: The seconds that a step waits for live workers, or for ones that have yet to come.
        join: Goes on with the run that the servers hold, even if it has had all of its workers.
    """

    def __init__(
        self,
        name: str,
        workers: int,
        aggregate: int | None = None,
        servers: int = 1,
        asynchronous: bool = False,
        *,
        towers: Towers | None = None,
        timeout: float = 300,
        join: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that is not empty, not {name!r}")
        if not isinstance(towers, Towers | None):
            raise TypeError(f"towers must be a gs.Towers or None, not {towers!r}")
        if asynchronous and aggregate not in (None, 1):
            raise ValueError("asynchronous servers apply each gradient alone: leave aggregate out")
        self.name, self.towers, self.timeout = name, towers, POSITIVE.check("timeout", timeout)
        self.workers, self.servers = (
            check_count("workers", workers),
            check_count("servers", servers),
        )
        self.asynchronous, self.join = bool(asynchronous), bool(join)
        if aggregate is None:
            aggregate = 1 if asynchronous else workers
        self.aggregate = check_count("aggregate", aggregate)
        self._connection: weakref.ref[Connection] | None = None

    def shutdown(self) -> None:
        """Ends the servers and frees the name. All that they held is lost, so save first."""
        self._connection = None
        end_servers(self.name, self.timeout)

    def strategy(self) -> Strategy:
        """Called by an optimizer, for its place among the workers."""
        local = Strategy() if self.towers is None else self.towers.strategy()
        return Worker(self, self._terms(), self._connect, local)

    def __repr__(self) -> str:
        terms = ", ".join(f"{name}={value}" for name, value in self._terms()._asdict().items())
        return f"ParameterServer({self.name!r}, {terms})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is sent to another process is another worker."""
        return vars(self) | {"_connection": None}

    def _terms(self) -> Terms:
        return Terms(self.workers, self.aggregate, self.servers, self.asynchronous)

    def _connect(self) -> Connection:
        connection = None if self._connection is None else self._connection()
        if connection is None:
            connection = Connection(self.name, self._terms(), self.timeout, self.join)
            self._connection = weakref.ref(connection)
        return connection
