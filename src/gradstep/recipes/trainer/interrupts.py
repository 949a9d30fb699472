"""Ctrl-C, put off until the iteration is whole."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

_ECHO = 1  # second, within which a launcher may pass on a signal that this process got too


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether SIGINT or SIGTERM came. A later one raises at once."""
    times: list[float] = []

    def note(*_: object) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > _ECHO:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in signal.SIGINT, signal.SIGTERM:
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: bool(times)
