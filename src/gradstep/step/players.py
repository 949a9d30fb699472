"""The live optimizers of this process, whose parameters may overlap."""

import gc
import threading
from typing import Any
from weakref import WeakSet

_players = WeakSet[Any]()
_lock = threading.Lock()


def register(player: Any) -> None:
    """Lets others find its `_entries`, and so its masters."""
    with _lock:
        _players.add(player)


def everyone() -> list[Any]:
    with _lock:
        return list(_players)


def check_replicas(optimizer: Any) -> None:
    """Two sets of replicas would each keep a copy of a shared weight, and undo each other."""
    if _conflict(optimizer) is None:
        return
    gc.collect()  # an optimizer that was dropped may linger in a cycle
    if (name := _conflict(optimizer)) is not None:
        raise ValueError(
            f"{name} also belongs to another optimizer. Optimizers whose parameters overlap need "
            "one and the same replicas object, without shard=True. If the other optimizer is no "
            "longer used, delete it first."
        )


def _conflict(optimizer: Any) -> str | None:
    ours, roster = optimizer._replica, optimizer._roster
    theirs = {
        id(parameter)
        for other in everyone()
        if other._replica is not ours
        and (other._replica.replicas is not ours.replicas or ours.sharded)
        for parameter in other._roster.parameters
    }
    pairs = zip(roster.names, roster.parameters, strict=True)
    return next((name for name, parameter in pairs if id(parameter) in theirs), None)
