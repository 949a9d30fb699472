"""Calls to an actor on this machine over a Unix socket, which is several times as quick as Ray.

For a small model, Ray's calls and its object store would be most of a step. The socket has no
file, and each end proves that it knows a secret, which the caller gets through Ray.
"""

import pickle
import secrets
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

import numpy as np

from gradstep.extras import require

LARGEST = 2**22  # bytes of weights. Beyond that, the store's fewer copies make up for its cost.
_ALIGNMENT = 16  # bytes, of each array in a message
_LOST = OSError, EOFError, AuthenticationError


class CallError(Exception):
    def __init__(self, cause: Exception) -> None:
        """`cause` is what the method raised, or what broke the connection."""
        super().__init__(repr(cause))
        self.cause = cause


class Answering:
    """The base of an actor that takes such calls. Each connection has a thread."""

    def hotline(self) -> tuple[str, bytes] | None:
        return self._listening if sys.platform == "linux" else None

    @cached_property
    def _listening(self) -> tuple[str, bytes]:
        address, secret = f"\0gradstep-{secrets.token_hex(8)}", secrets.token_bytes(32)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen()
        threading.Thread(target=self._accept, args=(listener, secret), daemon=True).start()
        return address, secret

    def _accept(self, listener: socket.socket, secret: bytes) -> None:
        with listener:
            while True:
                link = listener.accept()[0]
                threading.Thread(target=self._serve, args=(link, secret), daemon=True).start()

    def _serve(self, link: socket.socket, secret: bytes) -> None:
        with link, suppress(*_LOST):
            _shake_hands(link, secret, deliver_challenge, answer_challenge)
            while True:
                request = _receive(link)
                try:
                    method, arguments = _decode(request)
                    answer = _encode((None, getattr(self, method)(*arguments)))
                except Exception as error:
                    answer = _encode((error, None))
                link.sendall(answer)


class Hotline:
    """A caller's way to one actor. Where its socket is out of reach, calls go through Ray."""

    def __init__(self, actor: Any, timeout: float) -> None:
        self._actor, self._timeout, self._ray = actor, timeout, require("ray", "ray")
        self._idle: list[socket.socket] = []  # one that a call has left in mid-message is dropped
        weakref.finalize(self, _close_all, self._idle)
        self._is_in_reach = True

    def start(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Returns a function that waits for the result. No reference may travel either way."""
        if (link := self._link()) is None:
            answer = getattr(self._actor, method).remote(*arguments)
            return partial(self._ray.get, answer, timeout=self._timeout)
        try:
            link.sendall(_encode((method, arguments)))
        except _LOST as lost:
            raise CallError(lost) from None
        return partial(self._wait, link)

    def _wait(self, link: socket.socket) -> Any:
        try:
            error, result = _decode(_receive(link))
        except _LOST as lost:
            link.close()
            raise CallError(lost) from None
        self._idle.append(link)
        if error is not None:
            raise CallError(error)
        return result

    def _link(self) -> socket.socket | None:
        with suppress(IndexError):
            return self._idle.pop()
        if self._is_in_reach:
            found = self._ray.get(self._actor.hotline.remote(), timeout=self._timeout)
            with suppress(*_LOST):
                if found is not None:
                    return _dial(found[0], found[1], self._timeout)
        self._is_in_reach = False
        return None


def _dial(address: str, secret: bytes, timeout: float) -> socket.socket:
    limit = struct.pack("ll", int(min(timeout, 2**30)) + 1, 0)
    with ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            link.setsockopt(socket.SOL_SOCKET, option, limit)
        link.connect(address)
        _shake_hands(link, secret, answer_challenge, deliver_challenge)
        on_failure.pop_all()
    return link


def _shake_hands(link: socket.socket, secret: bytes, *challenges: Callable[..., None]) -> None:
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LARGEST)
    with Connection(link.dup().detach()) as framed:
        for challenge in challenges:
            challenge(framed, secret)


def _close_all(links: list[socket.socket]) -> None:
    for link in links:
        link.close()


def _encode(value: object) -> bytes:
    """Its length, the count and sizes of its parts, and those: a pickle, then the arrays in it."""
    arrays: list[pickle.PickleBuffer] = []
    # With Ray's pickler, a schedule may be a lambda.
    data = require("ray.cloudpickle", "ray").dumps(value, 5, arrays.append)
    parts = [data, *(array.raw() for array in arrays)]
    sizes = struct.pack(f"{1 + len(parts)}q", len(parts), *map(len, parts))
    padded = [x for part in (sizes, *parts) for x in (part, bytes(-len(part) % _ALIGNMENT))]
    return b"".join([struct.pack("q", sum(map(len, padded))), *padded])


def _decode(message: memoryview) -> Any:
    """Its arrays are views of the message."""
    (count,) = struct.unpack_from("q", message)
    parts, start = [], 0
    for size in 8 * (1 + count), *struct.unpack_from(f"{count}q", message, 8):
        parts.append(message[start : start + size])
        start += size + -size % _ALIGNMENT
    return pickle.loads(parts[1], buffers=parts[2:])


def _receive(link: socket.socket) -> memoryview:
    def read(size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            if not (count := link.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return whole

    return read(*struct.unpack("q", read(8)))
