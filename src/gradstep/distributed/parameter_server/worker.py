"""An optimizer whose state, and whose step, are on parameter servers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradstep.distributed import model_tensors
from gradstep.distributed.parameter_server import hotline
from gradstep.distributed.parameter_server.connection import Connection
from gradstep.distributed.parameter_server.messages import (
    Packed,
    Parcel,
    Player,
    Push,
    Ref,
    Reply,
    Terms,
    Writes,
    pack_entry,
    pack_gradient,
    unpack_entry,
)
from gradstep.distributed.parameter_server.weights import Weights
from gradstep.kernels.gradient_column import check_gradients
from gradstep.step.accumulator import PER_REPLICA, Accumulator
from gradstep.step.averaging import is_swapped
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.identity import same_objects
from gradstep.step.players import Registry
from gradstep.step.progress import Progress
from gradstep.step.sharding import Sharding
from gradstep.step.source import GradientSource
from gradstep.step.state import Entries
from gradstep.step.strategy import Capability, NamedRule, Strategy
from gradstep.step.warning import warn_at_users_line

_TOO_LATE = (
    "this worker has joined a run that is under way, and goes on from the servers' weights and "
    "state, not from what it wrote or loaded at its start. To go back to a checkpoint, load it "
    "after a step, or call shutdown() first."
)


class Worker(Strategy):
    """`reduce` sends the gradient and leaves nothing to apply here. `sync` takes the reply."""

    steps_together = True

    def __init__(
        self, replicas: Any, terms: Terms, connect: Callable[[], Connection], local: Strategy
    ) -> None:
        self.replicas, self.sharding, self._terms = replicas, Sharding(terms.aggregate), terms
        self._connect, self._local = connect, local  # `local` may be a set of towers
        self.cannot = cannot = {
            Capability.PRIVACY: "use a parameter server, where the workers that count depend on "
            "their speed, and so on their data: use gs.AllReduce",
            Capability.LATE_GROUPS: "be used under a parameter server: give all groups to the "
            "constructor",
            Capability.SAVED_GRADIENTS: "be saved, since the servers do not know of its gradients",
        }
        if local.sharding.replicas > 1:
            cannot[Capability.REPLICA_GRADIENTS] = "take both: use towers or a parameter server"
        self._has_pushed = False  # since it joined, or loaded a checkpoint
        self._is_averaged = False  # as of its last push
        self._joined_late = False  # a run that was under way, and has not pushed yet
        self._checkpoint: tuple[Progress, Entries] | None = (
            None  # until the first push after a load
        )
        self._reply: Reply | None = None

    @torch.no_grad()
    def setup(self, engine: Engine, rules: Sequence[NamedRule]) -> None:
        super().setup(engine, rules)
        self._local.setup(engine, rules)
        parameters, connection = engine.parameters, self._connect()
        tensors = model_tensors.model_tensors(parameters)
        self._connection, self._number = connection, connection.players
        self._parameters = parameters.tensors
        self._places = connection.deal(self._parameters)
        self._is_small = sum(p.nbytes for p in self._parameters) <= hotline.LARGEST
        rest = [tensor for tensor in tensors if tensor not in connection.places]
        names = "+".join(dict.fromkeys(rule.name for rule in rules))
        description = [
            *(model_tensors.describe(tensor, name, False) for tensor, name in tensors.items()),
            f"{names} with groups of {np.bincount(parameters.groups).tolist()} tensors",
            f"the places {self._places}",
        ]
        while not (
            reply := connection.call("join", connection.newcomer, self._number, description)
        ):
            weights = self._put(lambda rows: {r: Packed.of(self._parameters[r]) for r in rows})
            player = self._as_player(description)
            connection.call("add_player", self._number, player, weights, [*map(Packed.of, rest)])
        connection.count_player()
        model_tensors.overwrite(rest, map(Packed.tensor, reply.asked_for[0]))
        if reply.statistics:
            model_tensors.overwrite(
                parameters.statistics.buffers(), map(Packed.tensor, reply.statistics)
            )
        parameters.statistics.remember()
        self._weights = Weights(self._parameters, parameters.names, connection.loaded)
        # Another player may have loaded some, and the program have written to them since.
        self._adopt(reply, spared=self._weights.all_writes())
        self._weights.changing.clear()
        self._joined_late, engine.report = reply.version > 0, reply.report
        _workers.add(self)

    def source(self) -> GradientSource:
        if self._local.replicas is not None:
            return self._local.source()
        return Accumulator(self.engine, PER_REPLICA)

    # The step

    def reduce(self, gradients: Gradients | None, hyper: Hyperparameters) -> None:
        parameters = self.engine.parameters
        if not same_objects(parameters.tensors, self._parameters):
            raise RuntimeError("under a parameter server, param_groups must keep their parameters")
        own = gradients or Gradients(self._parameters, [], examples=0)
        if own.borrowed:
            check_gradients(own.tensors, parameters.tensors, parameters.names)
        pairs = enumerate(zip(own.tensors, self._parameters, strict=False))
        if by_row := {row: g for row, (g, p) in pairs if g is not None and p.requires_grad}:
            own.unscale()  # which raises if no example was counted
        self._amend_load()
        for other in _workers.others(self):  # our update will complete their averages
            if not other.engine.parameters.ids.isdisjoint(parameters.ids):
                other.send_writes()
        writes, self._is_averaged = self._weights.likely_writes(by_row), hyper.averaged
        by_server = self._by_server if self._is_small else self._put
        parcels = by_server(lambda rows: self._parcel(rows, by_row, writes))
        if not self._terms.asynchronous:
            hyper = hyper._replace(schedules=(), decay_schedule=None)
        version = self._claimed_version(writes)
        examples = own.examples if by_row else 0
        statistics = list(map(Packed.of, parameters.statistics.buffers()))
        push = Push(version, own.unit, examples, own.loss_scale, hyper, parcels, statistics)
        self._has_pushed, self._joined_late, self._checkpoint = True, False, None
        own.consume()  # so that an interrupt cannot make the gradient count twice
        arguments = self._connection.worker, self._number, push
        self._reply = self._connection.call("push", *arguments, is_small=self._is_small)

    def sync(self) -> None:
        engine, reply, self._reply = self.engine, self._reply, None
        assert reply is not None
        self._adopt(reply)
        report = engine.report = reply.report
        if engine.observer is not None:
            engine.observer(report, reply.rates, None)
        if not report.applied and report.tensors:
            engine.progress.check(report)

    def send_writes(self) -> None:
        """Before the servers add the average's last term, which is to have a mask or a clamp."""
        is_owed = self._is_averaged and self._has_pushed and not is_swapped(self.engine.parameters)
        if is_owed and (writes := self._weights.likely_writes(())):
            parcels = self._put(lambda rows: self._parcel(rows, {}, writes))
            self._connection.call("write", self._number, self._version, parcels)

    def _adopt(self, reply: Reply, spared: Collection[int] = ()) -> None:
        """Takes the servers' counters and weights. All of those are of one update."""
        self._weights.take(reply.weights, spared)
        self._local.sync()
        self._version, self.engine.progress = reply.version, reply.progress
        self.engine.learning_rates = reply.rates

    def _claimed_version(self, writes: Writes) -> int | None:
        """What a program does to its model at start-up must not replace the others' training."""
        if self._has_pushed or not (writes or self._checkpoint):
            return None if self._terms.asynchronous else self._version
        if writes and self._joined_late:
            warn_at_users_line(_TOO_LATE)
            return -1
        return self._version

    def _parcel(self, rows: list[int], gradients: dict[int, Tensor], writes: Writes) -> Parcel:
        names = self.engine.parameters.names
        return Parcel(
            {row: pack_gradient(gradients[row], names[row]) for row in rows if row in gradients},
            {row for row in rows if self._parameters[row].requires_grad},
            {row: writes[row] for row in rows if row in writes},
        )

    def _by_server(self, message: Callable[[list[int]], object]) -> dict[int, Any]:
        """For each server, the message about its rows."""
        rows = defaultdict(list)
        for row, place in enumerate(self._places):
            rows[place.server].append(row)
        return {server: message(own) for server, own in rows.items()}

    def _put(self, message: Callable[[list[int]], object]) -> dict[int, Ref]:
        return self._by_server(lambda rows: self._connection.put(message(rows)))

    def _as_player(self, description: list[str]) -> Player:
        engine, parameters = self.engine, self.engine.parameters
        backend = "eager" if engine.state.backend == "eager" else "auto"  # servers use their CPUs
        sizes = [parameter.numel() for parameter in self._parameters]
        rows = self._places, parameters.names, parameters.groups, sizes
        return Player(description, backend, *rows, self._is_small, engine.progress)

    # State

    def full_state(self, keys: Collection[str] | None, is_idle: bool) -> Entries:
        """Also brings the model up to date, so that it and the state are of one update."""
        self._amend_load()
        self.send_writes()
        reply = self._connection.call("read_state", self._number, keys)
        if is_idle:
            self._adopt(reply._replace(weights=[]) if reply.version == self._version else reply)
        rows = (item for part in reply.asked_for for item in part.items())
        return {self._parameters[row]: unpack_entry(entry) for row, entry in rows}

    def after_load(self) -> bool:
        state = self.engine.state
        self._checkpoint = copy.deepcopy(self.engine.progress), state.entries
        state.entries, self._has_pushed = defaultdict(dict), False
        return self._send_checkpoint(amends=False)

    def _amend_load(self) -> None:
        """If the model was loaded after the optimizer, the servers got the wrong weights."""
        is_open = self._checkpoint is not None and not is_swapped(self.engine.parameters)
        if is_open and self._weights.all_writes():
            self._send_checkpoint(amends=True)

    def _send_checkpoint(self, amends: bool) -> bool:
        """Returns whether this worker was the first to do so."""
        assert self._checkpoint is not None
        (progress, entries), parameters, connection = (
            self._checkpoint,
            self._parameters,
            self._connection,
        )
        writes, counts = self._weights.hand_over(), (progress.updates, progress.skips)
        if self._joined_late and connection.call(
            "is_ahead", connection.worker, self._number, counts
        ):
            warn_at_users_line(_TOO_LATE)
            self._version = -1  # so its first gradient is stale, and it gets the servers' weights
            return False

        def message(rows: list[int]) -> object:
            state = {
                r: pack_entry(entries[parameters[r]]) for r in rows if parameters[r] in entries
            }
            return self._parcel(rows, {}, writes), state

        self._version, is_first = connection.call(
            "write_state", connection.worker, self._number, progress, self._put(message), amends
        )
        return bool(is_first)

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer on parameter servers cannot be copied: use its state_dict")


_workers = Registry[Worker]()
