"""A process's calls to the servers of one name, and its signs of life."""

import atexit
import secrets
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from gradstep.distributed.parameter_server.hotline import CallError, Hotline
from gradstep.distributed.parameter_server.messages import (
    NAMESPACE,
    Newcomer,
    Packed,
    Place,
    Ref,
    Reply,
    Terms,
)
from gradstep.extras import require

_LONGEST_SILENCE = 10.0  # seconds, after which a worker is taken for dead
_hearts = weakref.WeakKeyDictionary[threading.Thread, threading.Event]()


def started_ray() -> Any:
    """Any call into a Ray that is not started would start one, open to the whole network."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        raise RuntimeError(
            "gs.ParameterServer needs a running Ray. Use `with gs.local_ray():` on one machine, or "
            "ray.init(address=...) to join a cluster."
        )
    return ray


def end_servers(name: str, timeout: float) -> None:
    ray, deadline = started_ray(), time.monotonic() + timeout
    with suppress(ValueError):  # which says that the name is free
        while time.monotonic() < deadline:
            ray.kill(ray.get_actor(name, NAMESPACE))
            time.sleep(0.05)
        raise RuntimeError(f"the parameter servers {name!r} did not end in {timeout:g} s")


class Connection:
    """One worker. It leaves when the last optimizer that holds this is dropped."""

    def __init__(self, name: str, terms: Terms, timeout: float, join: bool) -> None:
        ray = started_ray()
        from gradstep.distributed.parameter_server.chief import Chief

        self._name, self._timeout = name, timeout
        self.worker, self.players = secrets.token_hex(8), 0
        self.newcomer = Newcomer(self.worker, ray.get_runtime_context().get_job_id(), join)
        self.places: dict[Tensor, Place] = {}
        self.loaded: dict[Tensor, Packed] = {}  # each weight as it last came from the servers
        self._loads = [0] * terms.servers
        # A thread for each worker that waits, each that died waiting, and each heartbeat.
        actor = ray.remote(num_cpus=0, max_concurrency=4 * terms.workers + 8)(Chief)
        self._chief = actor.options(
            name=name, namespace=NAMESPACE, lifetime="detached", get_if_exists=True
        ).remote(name, terms, timeout, min(_LONGEST_SILENCE, timeout / 4))
        # The chief gives up first if it can, because it knows more of the cause.
        self._call_limit = 2 * timeout + _LONGEST_SILENCE
        self._hotline = Hotline(self._chief, self._call_limit)
        self._patience = self.call("greet", terms)
        self._heart: threading.Thread | None = None

    def deal(self, parameters: Sequence[Tensor]) -> list[Place]:
        """The largest tensor first, each to the server that has the fewest bytes."""
        for parameter in sorted(parameters, key=lambda p: (not p.requires_grad, -p.nbytes)):
            if parameter not in self.places:
                server = self._loads.index(min(self._loads))
                self._loads[server] += parameter.nbytes
                self.places[parameter] = Place(server, len(self.places))
        return [self.places[parameter] for parameter in parameters]

    def count_player(self) -> None:
        self.players += 1
        if self._heart is None:
            gone = threading.Event()
            weakref.finalize(self, gone.set)
            arguments = self._chief, self.worker, gone, self._patience / 8
            self._heart = threading.Thread(target=_beat, args=arguments, daemon=True)
            self._heart.start()
            _hearts[self._heart] = gone
            atexit.unregister(_leave_all)
            atexit.register(_leave_all)  # after Ray's own handler, so that it runs before that

    def put(self, value: object) -> Ref:
        return started_ray().put(value)

    def call(self, method: str, *arguments: Any, is_small: bool = False) -> Any:
        ray = started_ray()
        try:
            if is_small:
                return self._hotline.start(method, *arguments)()
            answer = getattr(self._chief, method).remote(*arguments)
            result = ray.get(answer, timeout=self._call_limit)
            if not isinstance(result, Reply):
                return result
            # If another worker in this process drops a reference as we get it, Ray may lose track
            # of it and wait for ever. Reading the answer again tells it anew.
            with suppress(ray.exceptions.GetTimeoutError):
                return _fetch(result, _LONGEST_SILENCE)
            return _fetch(ray.get(answer), self._timeout)
        except (ray.exceptions.RayError, CallError) as error:
            if isinstance(error, ray.exceptions.RayTaskError | CallError):
                if type(error.cause) in (ValueError, RuntimeError):
                    raise error.cause from None
                if not isinstance(error.cause, OSError | EOFError):
                    raise
            raise RuntimeError(
                f"the parameter server {self._name!r} has died, was shut down, or does not answer. "
                "Call shutdown(), and resume from a checkpoint."
            ) from error


def _fetch(reply: Reply, timeout: float) -> Reply:
    ray, count, parts = started_ray(), len(reply.weights), [*reply.weights, *reply.asked_for]
    stored = iter(ray.get([x for x in parts if isinstance(x, ray.ObjectRef)], timeout=timeout))
    values = [next(stored) if isinstance(x, ray.ObjectRef) else x for x in parts]
    return reply._replace(weights=values[:count], asked_for=values[count:])


def _beat(chief: Any, worker: str, gone: threading.Event, interval: float) -> None:
    with suppress(Exception, SystemExit):  # Ray has stopped, which the training thread finds out
        while not gone.wait(interval):
            started_ray()
            chief.beat.remote(worker)
        started_ray().get(chief.leave.remote(worker), timeout=_LONGEST_SILENCE)


def _leave_all() -> None:
    """A process that ends normally must not look like one that died, and awaits a replacement."""
    for heart, gone in list(_hearts.items()):
        gone.set()
        heart.join(_LONGEST_SILENCE)
