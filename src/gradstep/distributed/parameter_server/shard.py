"""One server's tensors, and the two passes over them."""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradstep.distributed.parameter_server.hotline import Answering
from gradstep.distributed.parameter_server.messages import (
    Packed,
    PackedSparse,
    Parcel,
    Player,
    Ref,
    pack_entry,
    unpack_entry,
)
from gradstep.distributed.parameter_server.quorum import Ticket
from gradstep.distributed.spread import spreads_of
from gradstep.kernels.measurement import Measurement
from gradstep.step.buffers import Buffers
from gradstep.step.engine import Engine
from gradstep.step.gradients import Gradients
from gradstep.step.hyperparameters import Hyperparameters
from gradstep.step.loss_scale import LossScaler
from gradstep.step.parameters import Parameters
from gradstep.step.progress import Progress
from gradstep.step.sharding import Sharding
from gradstep.step.state import State

_PER_THREAD = 2**18  # elements. With fewer, a thread's spinning would only take a worker's core.


class Shard(Answering):
    """The chief makes one call at a time. Only `stage` and `discard` may come in between."""

    def __init__(self, server: int, aggregate: int) -> None:
        self._server, self._sharding = server, Sharding(aggregate)
        self._weights: dict[int, Tensor] = {}  # by slot
        self._players: dict[int, _Part] = {}
        self._staged: dict[Ticket, Parcel] = {}
        self._threads = 1

    def add_player(self, number: int, player: Player, weights: list[Ref]) -> None:
        values, rows = ray.get(weights[0]), {}
        for row, (server, slot) in enumerate(player.places):
            if server == self._server:
                if slot not in self._weights:
                    self._weights[slot] = values[row].tensor().clone()
                rows[row] = self._weights[slot]
        self._players[number] = _Part(player, rows, self._sharding)

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def share_cores(self, servers: list[int]) -> None:
        """Ray gives one thread to an actor that reserves no CPU. `servers` are on this node."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        useful = sum(map(Tensor.numel, self._weights.values())) // _PER_THREAD
        chosen = os.environ.get("OMP_NUM_THREADS", "1") != "1"  # by the user, and not by Ray
        self._threads = torch.get_num_threads() if chosen else min(cores // servers[0], useful) or 1

    def stage(self, ticket: Ticket, parcel: list[Ref]) -> bool:
        """Pins a gradient in this machine's store, where it then outlives its worker."""
        with suppress(ray.exceptions.ObjectLostError):
            self._staged[ticket] = ray.get(parcel[0])
        return ticket in self._staged

    def discard(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            self._staged.pop(ticket, None)

    @torch.no_grad()
    def measure(
        self,
        number: int,
        terms: Sequence[tuple[Ticket, float, float]],
        hyper: Hyperparameters,
        updates: int,
        inline: list[list[Parcel | None]],
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Pass 1 over the sum of the terms, each a ticket, its unit and its examples.

        Returns the statistics and the presence of all the player's rows, in the first term's unit.
        A term's parcel comes `inline`, or was staged.
        """
        if torch.get_num_threads() != self._threads:  # which each of the chief's threads has to set
            torch.set_num_threads(self._threads)
        part, sent = self._players[number], zip(terms, inline[0], strict=True)
        parcels = [parcel or self._staged.pop(ticket) for (ticket, _, _), parcel in sent]
        for parcel in parcels:
            part.write(parcel)
        trainable = set().union(*(parcel.trainable for parcel in parcels))
        for row, weight in part.weights.items():
            weight.requires_grad = row in trainable
        found = [
            Gradients(
                part.engine.parameters.tensors, part.in_order(parcel.gradients), unit, examples
            )
            for parcel, (_, unit, examples) in zip(parcels, terms, strict=True)
        ]
        total = found[0]
        if len(found) > 1:
            total = Gradients.empty_like(total)
            total.buffers = part.buffers
            for term in found:
                total.add(term)
            if any(group.rule.reads_spread for group in hyper.groups):
                total.spreads = spreads_of(total, found)
        return part.measure(total, hyper, updates)

    def update(self, number: int, norm: float) -> list[Any]:
        """Pass 2, under the norm over all servers. Returns the new weights."""
        self._players[number].update(norm)
        return self.weights(number)

    def weights(self, number: int, everything: bool = False) -> list[Any]:
        """A snapshot. Weights that no player has ever changed are left out, unless asked for."""
        changed = set().union(*(part.changed for part in self._players.values()))
        part = self._players[number]
        rows = [(row, w) for row, w in part.weights.items() if everything or w in changed]
        if part.is_small:
            return [{row: Packed.of(w.detach().clone()) for row, w in rows}]
        return [ray.put({row: Packed.of(w) for row, w in rows})]

    @torch.no_grad()
    def write(self, number: int, parcel: list[Ref]) -> None:
        self._players[number].write(ray.get(parcel[0]))

    def read_state(self, number: int, keys: Collection[str] | None) -> list[Ref]:
        part = self._players[number]
        part.engine.state.settle_average()
        entries = {
            row: part.engine.state.entries.get(weight, {}) for row, weight in part.weights.items()
        }
        return [ray.put({row: pack_entry(entry, keys) for row, entry in entries.items() if entry})]

    @torch.no_grad()
    def write_state(self, number: int, state: list[Ref]) -> None:
        part = self._players[number]
        parcel, entries = ray.get(state[0])
        part.write(parcel)
        loaded = {part.weights[row]: unpack_entry(entry) for row, entry in entries.items()}
        part.engine.state.load(loaded)


class _Part:
    """The rows of one player that live on one server."""

    def __init__(self, player: Player, weights: dict[int, Tensor], sharding: Sharding) -> None:
        self.weights, self._rows = weights, len(player.places)
        self.is_small = player.is_small
        self.buffers = Buffers(player.backend)
        self.changed: set[Tensor] = set()
        names, groups = ([each[row] for row in weights] for each in (player.names, player.groups))
        (parameters := Parameters()).assign(list(weights.values()), names, groups)  # type: ignore[arg-type]
        # The chief keeps the loss scale and the counts that matter, for all servers.
        progress = Progress(LossScaler(None, is_fixed=False), max_skips=2**53)
        self.engine = Engine(State(parameters, player.backend, sharding), progress)

    def in_order(self, gradients: dict[int, Packed | PackedSparse]) -> list[Tensor | None]:
        return [gradients[row].tensor() if row in gradients else None for row in self.weights]

    def write(self, parcel: Parcel) -> None:
        for row, (where, values) in parcel.writes.items():
            self.changed.add(weight := self.weights[row])
            if where is None:
                weight.copy_(values.tensor())
            else:
                weight[where.tensor()] = values.tensor()

    def measure(
        self, total: Gradients, hyper: Hyperparameters, updates: int
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        present = [gradient is not None for gradient in total.tensors]
        self.changed.update(w for w, here in zip(total.parameters, present, strict=True) if here)
        total.examples = total.examples or 1  # with none, the chief calls the update off
        # The chief alone decides on a skip.
        hyper = hyper._replace(largest_norm=sys.float_info.max, skip_spikes=None)
        self.engine.progress.updates, self._step = updates, (total, hyper)
        measurement = self.engine.measure(total, hyper)
        assert measurement is not None
        statistics, presence = np.zeros((self._rows, 3)), np.zeros(self._rows, bool)
        statistics[list(self.weights)] = measurement.read_statistics()
        presence[list(self.weights)] = present
        return statistics, presence

    def update(self, norm: float) -> None:
        total, hyper = self._step
        del self._step
        self.engine.apply(total, Measurement(norm, np.empty(0), sys.float_info.max), hyper)
