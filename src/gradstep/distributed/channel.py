"""Small messages between ranks on one Linux machine, for which Gloo is slow.

They go over Unix sockets, and not through flags in shared memory. So a rank that waits can sleep,
a dead one is noticed at once, and the kernel orders memory on every processor: what a rank wrote
before it sent a message is there for the rank that has received it.
"""

import os
import secrets
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import NoReturn

LARGEST = 2**15  # bytes in a message. Several fit into a socket's buffer, so no send has to wait.
_SPIN = 2e-4  # seconds before a waiting rank sleeps, since waking takes a while too
_NUMBER = struct.Struct("i")  # a message's length, a rank, or a file descriptor
_CREDENTIALS = struct.Struct("iII")  # process, user and group

Gather = Callable[[Sequence[float]], list[list[float]]]


class _Peer:
    def __init__(self, rank: int, link: socket.socket) -> None:
        self.rank, self.link = rank, link
        self.unread = 0  # its messages that answer ours. Only the last one is wanted.
        self.files: list[int] = []
        self._inbox = bytearray()

    def answer(self) -> bytearray | None:
        """Its answer to our last message, if that has come. Raises OSError if it never will."""
        inbox, start = self._inbox, _NUMBER.size
        while True:
            while len(inbox) >= start:
                if len(inbox) < (end := start + _NUMBER.unpack_from(inbox)[0]):
                    break
                message = inbox[start:end]
                del inbox[:end]
                self.unread -= 1
                if not self.unread:
                    return message
            try:
                room = socket.CMSG_SPACE(_NUMBER.size)
                data, extras, *_ = self.link.recvmsg(LARGEST, room, socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return None
            if not data:
                raise ConnectionResetError
            inbox += data
            self.files += [file for *_, files in extras for (file,) in _NUMBER.iter_unpack(files)]


class Channel:
    """Every rank sends the same sequence of messages, each to all the others."""

    def __init__(self, rank: int, links: dict[int, socket.socket], timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self._peers = [_Peer(*item) for item in sorted(links.items())]
        self.close = weakref.finalize(self, _close_all, list(links.values()))
        self.close.atexit = False  # another handler may still train or save
        _channels.add(self)

    def send(self, message: bytes, file: int | None = None) -> None:
        """With no `gather`, the others' answers are dropped when they come."""
        frame = _NUMBER.pack(len(message)) + message
        extras = (
            [] if file is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _NUMBER.pack(file))]
        )
        for peer in self._peers:
            peer.unread += 1
            try:
                is_sent = peer.link.sendmsg([frame], extras, socket.MSG_NOSIGNAL) == len(frame)
            except OSError as error:
                # A rank that has ended may have left its reason, which `gather` will read.
                is_sent = isinstance(error, ConnectionError)
            if not is_sent:
                self._give_up(f"the connection to rank {peer.rank} is broken")

    def gather(self, message: bytes, file: int | None = None) -> bytearray:
        """The messages of all ranks, which have one length, in the order of the ranks."""
        self.send(message, file)
        answers = {self._rank: bytearray(message)}
        waiting, start = self._peers, time.monotonic()
        while waiting := [peer for peer in waiting if not self._take(peer, answers)]:
            if _SPIN < (waited := time.monotonic() - start) < self._timeout:
                _sleep_on(waiting, self._timeout - waited)
            elif waited >= self._timeout:
                self._give_up(
                    f"rank {waiting[0].rank} has not come to this call within the process group's "
                    f"timeout of {self._timeout:g} s"
                )
        for rank, answer in answers.items():
            if len(answer) != len(message):
                self._give_up(f"rank {rank} is out of step, as after an interrupt")
        return bytearray().join(map(answers.__getitem__, range(len(answers))))

    def swap_files(self, file: int | None) -> dict[int, int]:
        """The open files that the other ranks have passed, by rank. The caller closes them."""
        self.gather(b"", file)
        return {peer.rank: peer.files.pop() for peer in self._peers if peer.files}

    def _take(self, peer: _Peer, answers: dict[int, bytearray]) -> bool:
        try:
            answer = peer.answer()
        except OSError:
            self._give_up(f"rank {peer.rank} has ended, or has lost another rank")
        if answer is not None:
            answers[peer.rank] = answer
        return answer is not None

    def _give_up(self, cause: str) -> NoReturn:
        self.close()  # so that the others raise too
        raise RuntimeError(f"{cause}. Start the job again, from a checkpoint.") from None


def connect(rank: int, gather: Gather, timeout: float) -> Channel | None:
    """All ranks call this. It gives None on all of them, unless each can reach every other.

    The sockets have no file, and they listen only during this call, to this user alone.
    """

    def all_managed(action: Callable[[], None]) -> bool:
        try:
            action()
        except (OSError, struct.error):
            return all(done for (done,) in gather([False]))
        return all(done for (done,) in gather([True]))

    def new_socket() -> socket.socket:
        if sys.platform != "linux":
            raise OSError("only Linux has sockets with abstract names")
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        return opened.enter_context(socket.socket(socket.AF_UNIX, kind))

    def listen() -> None:
        links[rank] = new_socket()
        links[rank].bind(addresses[rank])
        links[rank].listen(len(addresses))

    def call_earlier_ranks() -> None:
        for other in range(rank):
            links[other] = new_socket()
            links[other].connect(addresses[other])
            _check_user(links[other]).send(_NUMBER.pack(rank), socket.MSG_NOSIGNAL)

    def answer_later_ranks() -> None:
        with links.pop(rank) as listener:
            while len(links) < len(addresses) - 1:
                link = _check_user(opened.enter_context(listener.accept()[0]))
                link.setblocking(False)
                links[_NUMBER.unpack(link.recv(_NUMBER.size))[0]] = link

    addresses = [f"\0gradstep-{int(name):x}" for (name,) in gather([secrets.randbits(52)])]
    links: dict[int, socket.socket] = {}
    with ExitStack() as opened:
        if not all(map(all_managed, (listen, call_earlier_ranks, answer_later_ranks))):
            return None
        opened.pop_all()
    return Channel(rank, links, timeout)


def _check_user(link: socket.socket) -> socket.socket:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError("the process at the other end is another user's")
    return link


def _sleep_on(peers: list[_Peer], seconds: float) -> None:
    poll = select.poll()
    for peer in peers:
        poll.register(peer.link, select.POLLIN)
    poll.poll(min(seconds, 3600) * 1000)


def _close_all(links: Iterable[socket.socket]) -> None:
    for link in links:
        link.close()


def _close_in_child() -> None:
    """A data loader's worker that held a rank's sockets would hide that rank's death."""
    for channel in list(_channels):
        channel.close()


_channels = weakref.WeakSet[Channel]()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_in_child)
