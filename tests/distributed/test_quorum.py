"""The quorum under seeded orders of arrival, delay and death. No Ray is involved."""

import itertools
import random
from collections import Counter

import pytest

from gradstep.distributed.parameter_server.quorum import Quorum, Ticket, Verdict


class Job:
    """Workers that step their players in turn, as a chief would serve them."""

    def __init__(self, workers, aggregate, players):
        self.quorum, self.players = Quorum(workers, aggregate), players
        self.numbers, self.names = itertools.count(), itertools.count()
        self.versions, self.next_player, self.blocked = {}, {}, {}
        self.came_from, self.fates, self.updates = {}, {}, Counter()
        for _ in range(workers):
            self.add_worker()

    def add_worker(self):
        worker = next(self.names)
        self.versions[worker] = [self.quorum.versions[p] for p in range(self.players)]
        self.next_player[worker] = 0
        self.quorum.set_live(self.versions)

    def kill(self, worker):
        del self.versions[worker]
        self.blocked.pop(worker, None)
        self.quorum.set_live(self.versions)

    def free_workers(self):
        for ticket in self.quorum.deadlocked():
            self.quorum.withdraw(ticket)
            self.close(ticket, "stale")
        for worker, ticket in list(self.blocked.items()):
            assert self.quorum.is_waiting(ticket) == (ticket not in self.fates)
            if ticket in self.fates:
                self.load(worker, self.came_from[self.blocked.pop(worker)][0])
        return [worker for worker in self.versions if worker not in self.blocked]

    def step(self, worker):
        player, ticket = self.next_player[worker], Ticket(worker, next(self.numbers))
        self.next_player[worker] = (player + 1) % self.players
        version = self.versions[worker][player]
        self.came_from[ticket] = player, version
        verdict = self.quorum.offer(player, ticket, version)
        assert (verdict is Verdict.STALE) == (version < self.updates[player])
        if verdict is Verdict.STALE:
            self.close(ticket, "stale")
        elif verdict is Verdict.COMPLETE:
            self.update(player)
        elif verdict is Verdict.WAIT:
            self.blocked[worker] = ticket
        if verdict in (Verdict.STALE, Verdict.COMPLETE):
            self.load(worker, player)

    def update(self, player):
        tickets, quorum = self.quorum.take(player), self.quorum
        pending = [t for t, (p, _) in self.came_from.items() if p == player and t not in self.fates]
        assert tickets == pending and len(tickets) == quorum.aggregate
        assert max(Counter(ticket.worker for ticket in tickets).values()) <= quorum.share
        for ticket in tickets:
            assert self.came_from[ticket] == (player, self.updates[player])
            self.close(ticket, "applied")
        self.updates[player] += 1
        quorum.versions[player] += 1

    def load(self, worker, player):
        self.versions[worker][player] = self.quorum.versions[player]

    def close(self, ticket, fate):
        assert ticket not in self.fates
        self.fates[ticket] = fate


@pytest.mark.parametrize("players", [1, 2, 3])
def test_updates_go_on_exactly_while_a_quorum_lives(players):
    lost = 0
    for seed in range(150):
        draw = random.Random(seed)
        workers = draw.randint(1, 5)
        job = Job(workers, draw.randint(1, 2 * workers), players)
        speeds, idle = [draw.choice([1, 1, 8]) ** -1 for _ in range(300)], 0
        for _ in range(200):
            if draw.random() < 0.01 and len(job.versions) > 1:
                job.kill(draw.choice(list(job.versions)))
            elif draw.random() < 0.005:
                job.add_worker()
            enough = len(job.versions) * job.quorum.share >= job.quorum.aggregate
            if enough:
                assert all(map(job.quorum.can_complete, range(players)))
            if not (free := job.free_workers()):
                assert not enough
                waited_for = {job.came_from[ticket][0] for ticket in job.blocked.values()}
                assert not any(map(job.quorum.can_complete, waited_for))
                lost += 1
                break
            before = job.updates.total()
            job.step(*draw.choices(free, [speeds[worker] for worker in free]))
            idle = idle + 1 if enough and job.updates.total() == before else 0
            assert idle < 120
    assert 10 < lost < 140


def test_workers_that_have_yet_to_come_are_waited_for():
    quorum = Quorum(workers=3, aggregate=3)
    quorum.set_live("a")
    assert quorum.offer(0, Ticket("a", 0), 0) is Verdict.WAIT
    assert quorum.can_complete(0) and not quorum.deadlocked()
    quorum.set_live("ab")
    quorum.set_live("a")
    assert not quorum.can_complete(0)


def test_two_survivors_that_wait_for_different_players_are_brought_together():
    quorum = Quorum(workers=3, aggregate=2)
    quorum.set_live("abc")
    quorum.offer(1, Ticket("a", 0), 0)
    quorum.offer(0, Ticket("b", 1), 0)
    assert not quorum.deadlocked()
    quorum.set_live("ab")
    assert quorum.deadlocked() == [Ticket("b", 1)]
