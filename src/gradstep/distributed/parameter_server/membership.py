"""Whether a worker that comes is part of the run, or of another trial under the same name.

This knows nothing of Ray, and is told the time.
"""

import math
from dataclasses import dataclass


@dataclass
class _Member:
    job: str
    heard: float  # when it last showed that it lives, or left
    has_left: bool = False


class Membership:
    """A run has room for `workers`. A further one must take the place of one that is gone."""

    def __init__(self, workers: int, patience: float) -> None:
        """After `patience` seconds of silence, a worker is taken for dead."""
        self._workers, self._patience = workers, patience
        self._members: dict[str, _Member] = {}
        self.last_gradient = -math.inf  # when one came, or waited for others

    def add(self, worker: str, job: str, now: float) -> None:
        self._members.setdefault(worker, _Member(job, now))

    def beat(self, worker: str, now: float) -> None:
        self._members[worker].heard = now

    def leave(self, worker: str, now: float) -> None:
        self._members[worker].has_left, self._members[worker].heard = True, now

    def live(self, now: float) -> set[str]:
        members = self._members.copy().items()
        return {name for name, x in members if not x.has_left and now - x.heard < self._patience}

    def admits(self, worker: str, job: str, came: float, now: float) -> bool | None:
        """None means that it is too early to tell who of the others is still there."""
        if worker in self._members or len(self._members) < self._workers:
            return True
        if self.last_gradient >= came:
            return True
        # Those that were replaced fell silent before the others did.
        latest = sorted(self._members.values(), key=lambda x: x.heard)[-self._workers :]
        present = [x for x in latest if not x.has_left and x.heard > came]
        silent = [x for x in latest if not x.has_left and x.heard <= came]
        if any(now - x.heard < self._patience / 2 for x in silent):
            return None
        if present:
            return len(present) < self._workers
        # A job that stops its Ray falls silent just as one that is killed does.
        return any(x.job == job for x in silent)
