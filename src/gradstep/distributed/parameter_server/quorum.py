"""Which gradients make an update. This knows nothing of Ray, tensors or time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import NamedTuple


class Ticket(NamedTuple):
    """One gradient."""

    worker: Hashable
    number: int  # in the order of arrival


class Verdict(Enum):
    STALE = auto()  # dropped: it came from older weights
    QUEUED = auto()  # its worker owes this update more
    WAIT = auto()  # its worker has given its share
    COMPLETE = auto()  # it fills the queue


class Quorum:
    """Each player has a queue, and a version that every change of its weights advances."""

    def __init__(self, workers: int, aggregate: int) -> None:
        self.workers, self.aggregate = workers, aggregate
        self.share = -(-aggregate // workers)
        self.versions: dict[int, int] = defaultdict(int)
        self.live: set[Hashable] = set()
        self._ever_seen: set[Hashable] = set()
        self._queues: dict[int, list[Ticket]] = defaultdict(list)
        self._waiting: dict[Ticket, int] = {}  # the player of each ticket that holds its worker up

    def set_live(self, workers: Iterable[Hashable]) -> None:
        """The gradients that a worker gave before it left stay in their queues."""
        self.live = set(workers)
        self._ever_seen |= self.live

    def offer(self, player: int, ticket: Ticket, version: int) -> Verdict:
        if version != self.versions[player]:
            return Verdict.STALE
        queue = self._queues[player]
        queue.append(ticket)
        if len(queue) == self.aggregate:
            return Verdict.COMPLETE
        if self._given(player, ticket.worker) < self.share:
            return Verdict.QUEUED
        self._waiting[ticket] = player
        return Verdict.WAIT

    def take(self, player: int) -> list[Ticket]:
        """Empties a queue, which frees the workers that wait in it."""
        tickets = self._queues.pop(player, [])
        for ticket in tickets:
            self._waiting.pop(ticket, None)
        return tickets

    def is_waiting(self, ticket: Ticket) -> bool:
        return ticket in self._waiting

    def withdraw(self, ticket: Ticket) -> None:
        self._queues[self._waiting.pop(ticket)].remove(ticket)

    def can_complete(self, player: int) -> bool:
        """Whether the live workers, and those yet to come, owe enough to fill the queue."""
        owed = sum(max(0, self.share - self._given(player, worker)) for worker in self.live)
        return len(self._queues[player]) + owed + self._absent() * self.share >= self.aggregate

    def deadlocked(self) -> list[Ticket]:
        """The tickets to withdraw if every worker waits, and not all for the same player.

        That happens when a late worker has fallen a player behind, and a punctual one leaves.
        Those outside the fullest queue go on, and so come round to it.
        """
        waiting = {t: player for t, player in self._waiting.items() if t.worker in self.live}
        if not waiting or self._absent() or {ticket.worker for ticket in waiting} != self.live:
            return []
        queues = self._queues
        best = max(waiting.values(), key=lambda p: (len(queues[p]), -queues[p][0].number))
        return [ticket for ticket, player in waiting.items() if player != best]

    def _given(self, player: int, worker: Hashable) -> int:
        return sum(ticket.worker == worker for ticket in self._queues[player])

    def _absent(self) -> int:
        return max(0, self.workers - len(self._ever_seen))
