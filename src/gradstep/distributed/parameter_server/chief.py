"""The first server. It also decides for all of them, so that they take one and the same step.

A gradient joins a queue only once every server has pinned its part, or the chief holds all of it.
So a worker that dies in mid-push counts on all servers or on none.
"""

import copy
import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from gradstep.distributed.model_tensors import first_difference
from gradstep.distributed.parameter_server.hotline import Answering, CallError, Hotline
from gradstep.distributed.parameter_server.membership import Membership
from gradstep.distributed.parameter_server.messages import (
    NAMESPACE,
    Newcomer,
    Packed,
    Player,
    Push,
    Ref,
    Reply,
    Terms,
)
from gradstep.distributed.parameter_server.quorum import Quorum, Ticket, Verdict
from gradstep.distributed.parameter_server.shard import Shard
from gradstep.kernels.executor import NORM
from gradstep.kernels.measurement import Measurement
from gradstep.step.progress import Progress
from gradstep.step.report import Report

_POLL = 0.2  # seconds between a waiting worker's looks at who is alive


@dataclass
class _Seat:
    """What the chief keeps of one player."""

    player: Player
    progress: Progress
    servers: list[int]  # those that hold some of its weights
    rest_of_model: Ref  # the first worker's buffers and other parameters
    weights: list[Any] | None = None  # the latest snapshot
    rates: list[float] = field(default_factory=list)  # of the last update
    statistics: list[Packed] = field(default_factory=list)  # that came with the last gradient
    last_load: tuple[int, int] | None = None  # the counts of the checkpoint
    version_at_load: int = 0
    is_amended: bool = False
    loaders: set[str] = field(default_factory=set)


class Chief(Answering):
    """Each call runs in a thread of its own, and one that waits holds no other up."""

    def __init__(self, name: str, terms: Terms, timeout: float, patience: float) -> None:
        self._terms, self._timeout, self._patience = terms, timeout, patience
        self._quorum = Quorum(terms.workers, terms.aggregate)
        self._own = Shard(0, terms.aggregate)
        # These end with the chief. Their names are for `ray list actors`.
        actor: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Shard)
        named = partial(actor.options, namespace=NAMESPACE)
        self._others = {
            i: named(name=f"{name}/{i}/{secrets.token_hex(4)}").remote(i, terms.aggregate)
            for i in range(1, terms.servers)
        }
        self._hotlines = {i: Hotline(other, timeout) for i, other in self._others.items()}
        self._seats: dict[int, _Seat] = {}
        self._name, self._members = name, Membership(terms.workers, patience)
        self._numbers = itertools.count()
        self._pushes: dict[Ticket, Push] = {}
        self._replies: dict[Ticket, Reply | None] = {}  # for those that wait; None is "stale"
        self._changed = threading.Condition()
        self._fault: str | None = None  # why the servers can no longer be trusted

    def beat(self, worker: str) -> None:
        self._members.beat(worker, time.monotonic())

    def leave(self, worker: str) -> None:
        self._members.leave(worker, time.monotonic())

    def greet(self, terms: Terms) -> float:
        """Returns the silence, in seconds, after which a worker is taken for dead."""
        if terms != self._terms:
            raise ValueError(
                f"these servers run with {self._terms}, and this worker asks for {terms}. Use "
                "another name, or call shutdown() first."
            )
        return self._patience

    def join(self, newcomer: Newcomer, number: int, description: list[str]) -> Reply | None:
        """The player's weights and the rest of its model, or None if no worker has brought them."""
        with self._turn():
            if (seat := self._seats.get(number)) is None:
                return None
            if difference := first_difference(seat.player.description, description):
                raise ValueError(
                    f"this worker's model or optimizer differs from the servers': where they have "
                    f"{difference[0]}, it has {difference[1]}"
                )
            self._admit(newcomer)
            self._quorum.set_live({newcomer.worker, *self._quorum.live})
            everything = self._on_servers(seat, "weights", number, True)
            reply = self._reply(number, weights=_joined(everything))
            return reply._replace(asked_for=[seat.rest_of_model], statistics=seat.statistics)

    def add_player(self, number: int, player: Player, weights: dict[int, Ref], rest: Any) -> None:
        with self._turn():
            if number not in self._seats:
                seat = _Seat(player, player.progress, sorted(weights), ray.put(rest))
                self._on_servers(seat, "add_player", number, player, each=weights)
                nodes = self._on_servers(seat, "node")
                sharers = dict(zip(seat.servers, map(nodes.count, nodes), strict=True))
                self._on_servers(seat, "share_cores", each=sharers)
                self._seats[number] = seat

    def push(self, worker: str, number: int, push: Push) -> Reply:
        ticket, quorum = Ticket(worker, next(self._numbers)), self._quorum
        self._members.last_gradient = time.monotonic()
        if not self._seats[number].player.is_small:
            if push.version in (None, quorum.versions[number]):
                self._stage(self._seats[number], ticket, push)
            push = push._replace(parcels={})
        with self._turn():
            version = quorum.versions[number] if push.version is None else push.version
            self._pushes[ticket] = push
            self._seats[number].statistics = push.statistics
            match quorum.offer(number, ticket, version):
                case Verdict.QUEUED:
                    return self._reply(number, [], push.loss_scale)
                case Verdict.COMPLETE:
                    return self._update(number)
                case Verdict.WAIT if reply := self._wait(number, ticket):
                    return reply
            self._discard([ticket])
            return self._reply(number, None, push.loss_scale, stale=True)

    def write(self, number: int, version: int, parcels: dict[int, Ref]) -> None:
        """Takes a worker's writes to the weights of that `version`, unless it has passed."""
        with self._turn():
            if version == self._quorum.versions[number]:
                with self._writing():
                    self._on_servers(self._seats[number], "write", number, each=parcels)

    def read_state(self, number: int, keys: Collection[str] | None) -> Reply:
        with self._turn():
            state = self._on_servers(self._seats[number], "read_state", number, keys)
            return self._reply(number)._replace(asked_for=_joined(state))

    def is_ahead(self, worker: str, number: int, counts: tuple[int, int]) -> bool:
        """Whether other workers are training, and have passed a checkpoint that none has loaded."""
        with self._turn():
            seat, others = self._seats[number], self._members.live(time.monotonic()) - {worker}
            has_passed = bool(seat.rates) and counts <= (seat.progress.updates, seat.progress.skips)
            return has_passed and bool(others) and counts != seat.last_load

    def write_state(
        self, worker: str, number: int, progress: Progress, state: dict[int, Ref], amends: bool
    ) -> tuple[int, bool]:
        """Returns the version that the checkpoint is, and whether this call put it in place.

        Every worker runs the same program, so all load the same checkpoint. Only the first does
        anything, or one that starts late would undo the others' work. The same goes for the call
        that `amends` a load with weights that were loaded after it.
        """
        with self._turn():
            seat, counts = self._seats[number], (progress.updates, progress.skips)
            is_first = not seat.is_amended if amends else worker in seat.loaders
            is_first = is_first or counts != seat.last_load
            if is_first:
                with self._writing():
                    self._on_servers(seat, "write_state", number, each=state)
                tickets = self._quorum.take(number)
                self._discard(tickets)
                self._release(tickets, None)
                self._quorum.versions[number] += 1
                seat.progress, seat.last_load, seat.loaders = progress, counts, set()
                seat.is_amended = amends
                seat.version_at_load, seat.rates = self._quorum.versions[number], []
            seat.loaders.add(worker)
            return seat.version_at_load, is_first

    def _admit(self, newcomer: Newcomer) -> None:
        (worker, job, join), members, came = newcomer, self._members, time.monotonic()
        while (verdict := join or members.admits(worker, job, came, time.monotonic())) is None:
            self._changed.wait(_POLL)
        if not verdict:
            raise RuntimeError(
                f"the parameter servers {self._name!r} hold an earlier run, which has had all of "
                "its workers. For a new run, use another name or call shutdown() first. To go on "
                "with that run, or to read its weights, pass join=True."
            )
        members.add(worker, job, time.monotonic())

    # An update

    def _update(self, number: int) -> Reply:
        seat, tickets = self._seats[number], self._quorum.take(number)
        pushes, progress = [self._pushes.pop(ticket) for ticket in tickets], seat.progress
        counts = progress.updates, progress.skips
        loss_scale = max(push.loss_scale or 0 for push in pushes)
        examples = sum(push.examples for push in pushes)
        with self._writing():
            hyper = pushes[-1].hyper.at(progress.updates)
            terms = [(t, push.unit, push.examples) for t, push in zip(tickets, pushes, strict=True)]
            parcels = {i: [push.parcels.get(i) for push in pushes] for i in seat.servers}
            on_servers = partial(self._on_servers, seat, is_small=seat.player.is_small)
            found = on_servers("measure", number, terms, hyper, progress.updates, each=parcels)
            statistics, present = (np.sum(part, axis=0) for part in zip(*found, strict=True))
            norm = math.hypot(*statistics[:, NORM]) if examples else math.nan
            unscale = pushes[0].unit / (examples or 1)
            measurement = Measurement(norm, statistics, progress.limit(hyper, unscale))
            norm = norm if measurement.is_accepted() else math.nan
            weights = _joined(on_servers("update", number, norm))
        seat.weights, report = weights, Report(counts, rates=hyper.learning_rates)
        if examples:
            rows = seat.player.names, seat.player.sizes, present.astype(bool).tolist()
            report = Report(
                counts, loss_scale or 1.0, measurement, unscale, rows, hyper.learning_rates
            )
            progress.record(report, bool(loss_scale))
        if report.applied:
            self._quorum.versions[number] += 1
            seat.rates = hyper.learning_rates
        reply = self._reply(number)._replace(report=report)
        self._release(tickets, reply)
        return reply

    def _wait(self, number: int, ticket: Ticket) -> Reply | None:
        quorum, start = self._quorum, time.monotonic()
        last_hope = start  # a replacement gets a moment to arrive
        self._replies[ticket] = None
        try:
            while quorum.is_waiting(ticket):
                now = self._members.last_gradient = time.monotonic()
                quorum.set_live(self._members.live(now))
                for stuck in quorum.deadlocked():
                    quorum.withdraw(stuck)
                    self._changed.notify_all()
                if not quorum.is_waiting(ticket):
                    break
                last_hope = now if quorum.can_complete(number) else last_hope
                if now - last_hope > self._patience or now - start > self._timeout:
                    quorum.withdraw(ticket)
                    self._discard([ticket])
                    raise RuntimeError(self._why_no_update(is_lost=last_hope < now))
                self._changed.wait(_POLL)
            self._check_health()
            return self._replies[ticket]
        finally:
            del self._replies[ticket]

    def _why_no_update(self, is_lost: bool) -> str:
        quorum = self._quorum
        need = (
            f"an update needs {quorum.aggregate} gradients, and {len(quorum.live)} of "
            f"{quorum.workers} workers are alive"
        )
        if is_lost:
            return f"the quorum is lost: {need}. Start replacements, or resume from a checkpoint."
        return f"no quorum came within timeout={self._timeout:g} s: {need}"

    def _release(self, tickets: list[Ticket], reply: Reply | None) -> None:
        self._replies.update(dict.fromkeys(self._replies.keys() & tickets, reply))
        self._changed.notify_all()

    def _reply(
        self,
        number: int,
        weights: list[Ref] | None = None,
        loss_scale: float | None = None,
        stale: bool = False,
    ) -> Reply:
        seat = self._seats[number]
        if weights is None:
            weights = seat.weights or _joined(self._on_servers(seat, "weights", number))
            seat.weights = weights
        progress = copy.deepcopy(seat.progress)  # a reply outlives the lock
        report = Report(
            (progress.updates, progress.skips), loss_scale or 1.0, stale=stale, rates=seat.rates
        )
        return Reply(self._quorum.versions[number], progress, report, weights, seat.rates)

    # The servers

    def _stage(self, seat: _Seat, ticket: Ticket, push: Push) -> None:
        if not all(self._on_servers(seat, "stage", ticket, each=push.parcels)):
            self._discard([ticket])
            raise RuntimeError("a gradient was lost on its way, with its worker or its machine")

    def _discard(self, tickets: list[Ticket]) -> None:
        pushes = {ticket: self._pushes.pop(ticket, None) for ticket in tickets}
        if staged := [ticket for ticket, push in pushes.items() if not (push and push.parcels)]:
            self._own.discard(staged)
            for other in self._others.values():
                other.discard.remote(staged)

    def _on_servers(
        self,
        seat: _Seat,
        method: str,
        *arguments: Any,
        each: Mapping[int, Any] | None = None,
        is_small: bool = False,
    ) -> list[Any]:
        """Calls all of a player's servers at once.

        Each may get a value of its own, in a list, so that Ray leaves a reference as it is.
        """

        def given(server: int) -> tuple[Any, ...]:
            return arguments if each is None else (*arguments, [each[server]])

        def start(server: int) -> Callable[[], Any]:
            if is_small:
                return self._hotlines[server].start(method, *given(server))
            call = getattr(self._others[server], method).remote(*given(server))
            return partial(ray.get, call, timeout=self._timeout)

        try:
            waits = [start(server) for server in seat.servers if server]
            own = [getattr(self._own, method)(*given(0))] if 0 in seat.servers else []
            return own + [wait() for wait in waits]
        except (RayError, CallError) as error:
            self._break(f"one of them has died or failed ({error})")
            raise RuntimeError(self._fault) from None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            self._check_health()
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After an error inside, some servers may have written and others not."""
        for seat in self._seats.values():
            seat.weights = None
        try:
            yield
        except Exception as error:
            self._break(f"a change of their weights failed halfway ({error!r})")
            raise

    def _break(self, cause: str) -> None:
        with self._changed:
            self._fault = self._fault or (
                f"the parameter servers have stopped, because {cause}. Call shutdown(), and "
                "resume from a checkpoint."
            )
            for number in self._seats:
                self._release(self._quorum.take(number), None)

    def _check_health(self) -> None:
        if self._fault is not None:
            raise RuntimeError(self._fault)


def _joined(lists: list[list[Ref]]) -> list[Ref]:
    return list(itertools.chain.from_iterable(lists))
